// A function that knows nothing of tracing: Deno's OpenTelemetry adds the headers.
// GET /N calls URL/N-1, and answers with each hop's status and the last body.
// Usage: function.ts serve|node URL
import { createServer } from "node:http";

const [server, url] = Deno.args;

async function hop(path: string): Promise<string> {
  const left = Number(path.slice(1));
  if (!(left > 0)) return "";
  const reply = await fetch(`${url}/${left - 1}`);
  return `${reply.status} ${await reply.text()}`;
}

const onListen = () => console.log("listening");
if (server === "serve") {
  Deno.serve({ port: 8080, onListen }, async (request) => new Response(await hop(new URL(request.url).pathname)));
} else {
  createServer(async (request, response) => response.end(await hop(request.url!))).listen(8080, onListen);
}
