// A Deno function that makes the calls which a request asks for, and answers with
// what became of them. ../errand.go describes errands.

async function handshake(errand) {
  const { hostname, port } = new URL(errand.url);
  const connection = await Deno.connectTls({ hostname, port: Number(port), alpnProtocols: [errand.alpn] });
  await connection.handshake();
  connection.close();
  return { status: 200 };
}

async function call(errand, headers) {
  using client = errand.unpooled ? Deno.createHttpClient({ proxy: errand.proxy && { url: errand.proxy } }) : undefined;
  for (let retries = errand.retries; ; retries--) {
    const response = await fetch(errand.url, { headers, client });
    const body = await response.text();
    if (response.status !== 429 || retries === 0) return { status: response.status, body };
    const seconds = Number(response.headers.get("retry-after") ?? 0.1);
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  }
}

Deno.serve({ port: Number(Deno.env.get("PORT")), onListen: () => console.error("listening") }, async (request) => {
  if (request.method !== "POST") return new Response("ok");
  const errand = await request.json();
  const headers = [...request.headers].filter(([name]) => errand.passOn?.includes(name));
  const calls = [];
  while (calls.length < errand.calls) {
    const done = (errand.alpn ? handshake(errand) : call(errand, headers)).catch((error) => ({ error: `${error}` }));
    calls.push(errand.inTurn ? await done : done);
  }
  return Response.json(await Promise.all(calls));
});
