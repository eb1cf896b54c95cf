// Drives the official AG-UI client. Each line of input is one run, and gets one line of output.
const readline = require("node:readline");
const { HttpAgent } = require("@ag-ui/client");

const agents = new Map();

async function run({ name, url, headers, threadId, add, parameters }) {
  if (!agents.has(name)) agents.set(name, new HttpAgent({ url, threadId }));
  const agent = Object.assign(agents.get(name), { url, headers });
  agent.addMessages(add);
  const events = [];
  const onEvent = ({ event }) => void events.push(event);
  let error = null;
  await agent.runAgent(parameters, { onEvent }).catch((thrown) => (error = String(thrown)));
  return { events, error, messages: agent.messages, interrupts: agent.pendingInterrupts };
}

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    console.log(JSON.stringify(await run(JSON.parse(line))));
  }
})();
