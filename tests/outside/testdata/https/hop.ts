// A function that calls its peer on every request. It has no tracing code:
// Deno's own OpenTelemetry passes the trace on.
const [peer, certFile, keyFile] = Deno.args;

Deno.serve({
  port: 8443,
  cert: Deno.readTextFileSync(certFile),
  key: Deno.readTextFileSync(keyFile),
  onListen: () => console.log("listening"),
}, async (request) => {
  const left = Number(new URL(request.url).pathname.slice(1));
  if (left === 0) return new Response("never stopped");
  const response = await fetch(`${peer}/${left - 1}`);
  return new Response(`${response.status} ${await response.text()}`);
});
