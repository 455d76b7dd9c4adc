// A Deno function that calls others with supabase-js. It has no tracing code:
// OTEL_DENO=true passes the trace on. ../loop.go describes orders and reports.
import { createClient, FunctionsHttpError } from "@supabase/supabase-js";

const clients = new Map();

function functionsAt(gateway) {
  if (!clients.has(gateway)) {
    clients.set(gateway, createClient(gateway, "no-key", { auth: { persistSession: false, autoRefreshToken: false } }));
  }
  return clients.get(gateway).functions;
}

async function call(order, branch) {
  const [self, ...others] = order.route;
  const route = [...others, self];
  const body = { ...order, id: order.id + branch, route, hops: order.hops - 1, padding: "x".repeat(order.pad) };
  const { error } = await functionsAt(order.gateway).invoke(route[0], { body });
  if (!error) return { status: 200 };
  if (error instanceof FunctionsHttpError) return { status: error.context.status, body: await error.context.text() };
  return { error: `${error.context} ${error.context?.cause ?? ""}` };
}

async function work(order) {
  if (order.pause) await new Promise((resolve) => setTimeout(resolve, order.pause));
  const width = order.hops > 0 && Date.now() < order.deadline ? order.width : 0;
  const calls = await Promise.all(Array.from({ length: width }, (_, branch) => call(order, branch)));
  console.log(JSON.stringify({ id: order.id, calls }));
}

Deno.serve({ port: Number(Deno.env.get("PORT")), onListen: () => console.error("listening") }, async (request) => {
  if (request.method === "POST") {
    const order = await request.json();
    const done = work(order);
    if (order.wait) await done;
  }
  return new Response("ok");
});
