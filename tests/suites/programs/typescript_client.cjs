// The official TypeScript SDK as an agent. Takes a plan as JSON, and prints what it saw as JSON.
const { Client, StreamableHTTPClientTransport } = require("@modelcontextprotocol/client");
const { StdioClientTransport } = require("@modelcontextprotocol/client/stdio");

async function main({ server, mode, calls }) {
  const client = new Client({ name: "typescript-suite", version: "1" }, { versionNegotiation: { mode } });
  const overHttp = typeof server === "string";
  await client.connect(overHttp ? new StreamableHTTPClientTransport(new URL(server)) : new StdioClientTransport(server));

  const { tools } = await client.listTools();
  const results = [];
  for (const call of calls) {
    results.push(await client.callTool(call));
  }
  const revision = client.getNegotiatedProtocolVersion();
  console.log(JSON.stringify({ revision, tools: tools.map((tool) => tool.name), results }));
  await client.close();
}

main(JSON.parse(process.argv[2]));
