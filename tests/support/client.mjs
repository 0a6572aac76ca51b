import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const task = JSON.parse(process.argv[2]);
const client = new Client({ name: "test", version: "1" }, task.negotiate ? { versionNegotiation: { mode: "auto" } } : {});
const requestInit = { headers: { Authorization: `Bearer ${task.token}` } };
const transport = new StreamableHTTPClientTransport(new URL(task.url), { requestInit });
await client.connect(transport);
const { tools } = await client.listTools();
const result = await client.callTool({ name: task.tool, arguments: task.arguments });
console.log(JSON.stringify({ version: transport.protocolVersion, tools: tools.map((tool) => tool.name), result }));
await client.close();
