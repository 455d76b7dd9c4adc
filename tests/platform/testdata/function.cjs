// A Node function that calls others with fetch. It has no tracing code: loading
// tracing.cjs first passes the trace on. ../loop.go describes orders and reports.
const http = require("node:http");
const { json } = require("node:stream/consumers");

async function call(order, branch) {
  const [self, ...others] = order.route;
  const route = [...others, self];
  const next = { ...order, id: order.id + branch, route, hops: order.hops - 1, padding: "x".repeat(order.pad) };
  try {
    const response = await fetch(`${order.gateway}/functions/v1/${route[0]}`, { method: "POST", body: JSON.stringify(next) });
    return { status: response.status, body: await response.text() };
  } catch (error) {
    return { error: `${error} ${error.cause}` };
  }
}

async function work(order) {
  const width = order.hops > 0 && Date.now() < order.deadline ? order.width : 0;
  const calls = await Promise.all(Array.from({ length: width }, (_, branch) => call(order, branch)));
  console.log(JSON.stringify({ id: order.id, calls }));
}

const server = http.createServer(async (request, response) => {
  const order = request.method === "POST" && (await json(request).catch(console.error));
  if (order?.wait) await work(order);
  response.end("ok");
  if (order && !order.wait) await work(order);
});
// Only the gateway closes idle connections, so none closes under a request.
server.keepAliveTimeout = 0;
server.listen(process.env.PORT, () => console.error("listening"));
