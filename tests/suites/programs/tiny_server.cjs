#!/usr/bin/env node
// The least that shakes hands and serves one tool, which gives the version of the package that it depends on.
const { version } = require("tiny-sdk");

const results = {
  initialize: { protocolVersion: "2025-11-25", capabilities: { tools: {} }, serverInfo: { name: "tiny", version } },
  "tools/list": { tools: [{ name: "version", inputSchema: { type: "object" } }] },
  "tools/call": { content: [{ type: "text", text: version }] },
  ping: {},
};

require("node:readline")
  .createInterface({ input: process.stdin })
  .on("line", (line) => {
    const { id, method } = JSON.parse(line);
    const answer = method in results ? { result: results[method] } : { error: { code: -32601, message: "no such method" } };
    if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, ...answer }));
  });
