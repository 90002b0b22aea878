#!/usr/bin/env node
// A stdio MCP server with a tool for each way to hang, like hanging_server.py. It has no dependencies, so that npx can
// run it offline.
const { execFileSync, spawn } = require("node:child_process");
const { once } = require("node:events");
const net = require("node:net");
const readline = require("node:readline");

const children = [];
const start = (program, ...args) => children[children.push(spawn(program, args)) - 1];
const never = () => new Promise(() => {});

const tools = {
  nothing() {},
  async leave_decoys({ port }) {
    start("sleep", "600");
    await new Promise((sent) => net.connect(port, "127.0.0.1").write("hello", sent));
  },
  spin: () => /^(a+)+$/.test("a".repeat(64) + "!"),
  spin_making_garbage() {
    for (let kept = []; ; kept = kept.length > 1e5 ? [] : kept) kept.push({ text: "x" + kept.length });
  },
  stop: () => process.kill(process.pid, "SIGSTOP"),
  child: () => once(start("tail", "-f", "/dev/null"), "exit"),
  child_blocking_the_loop: () => execFileSync("sleep", ["600"]),
  http: ({ port }) => fetch(`http://127.0.0.1:${port}/`),
  connecting: ({ port }) => once(net.connect(port, "127.0.0.1"), "connect"),
  deadlock: never,
  poll_forever: () => new Promise(() => setInterval(() => {}, 50)),
};

async function respond(method, params) {
  if (method === "initialize") {
    const serverInfo = { name: "hanging", version: "1" };
    return { result: { protocolVersion: "2025-11-25", capabilities: { tools: {} }, serverInfo } };
  }
  if (method === "tools/list") {
    return { result: { tools: Object.keys(tools).map((name) => ({ name, inputSchema: { type: "object" } })) } };
  }
  if (method === "tools/call") {
    await tools[params.name](params.arguments);
    return { result: { content: [] } };
  }
  return method === "ping" ? { result: {} } : { error: { code: -32601, message: "no such method" } };
}

readline.createInterface({ input: process.stdin }).on("line", async (line) => {
  const { id, method, params } = JSON.parse(line);
  if (method === "notifications/cancelled") {
    children.forEach((child) => child.kill());
  } else if (method && id !== undefined) {
    console.log(JSON.stringify({ jsonrpc: "2.0", id, ...(await respond(method, params)) }));
  }
});
