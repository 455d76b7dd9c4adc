// A function for Node and for Deno that makes one call for each request, and has no tracing code.
const forward = async () => (await fetch(process.env.API)).text();
const listening = () => console.error("listening");

if (globalThis.Deno) {
  Deno.serve({ port: 8080, onListen: listening }, async () => new Response(await forward()));
} else {
  require("node:http").createServer(async (_, response) => response.end(await forward())).listen(8080, listening);
}
