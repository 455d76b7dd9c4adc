// One Deno process that hosts many functions, and names the one at work in each call.
// GET /TENANT/HOPS calls /TENANT/HOPS-1, and passes the answer back.
const port = 8080;

Deno.serve({ port, onListen: () => console.error("listening") }, async (request) => {
  const [, tenant, hops] = new URL(request.url).pathname.split("/");
  if (hops === "0") return new Response("ok");
  const response = await fetch(`http://127.0.0.1:${port}/${tenant}/${hops - 1}`, {
    headers: { "x-tenant": tenant, baggage: `region=eu,tenant=${tenant}` },
  });
  return new Response(await response.text(), { status: response.status });
});
