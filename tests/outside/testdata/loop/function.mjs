// A function that calls its peer on every request, with fetch or node:http.
// It answers with the status of that call, followed by the peer's answer.
import http from "node:http";

const [client, peer] = process.argv.slice(2);

const clients = {
  async fetch(url, headers) {
    const response = await fetch(url, { headers });
    return `${response.status} ${await response.text()}`;
  },
  http: (url, headers) =>
    new Promise((resolve, reject) => {
      http
        .get(url, { headers }, async (response) => {
          resolve(`${response.statusCode} ${(await response.toArray()).join("")}`);
        })
        .on("error", reject);
    }),
};

http
  .createServer(async (request, response) => {
    const left = Number(request.url.slice(1));
    const { traceparent } = request.headers;
    response.end(left ? await clients[client](`${peer}/${left - 1}`, traceparent ? { traceparent } : {}) : "");
  })
  .listen(8080, () => console.log("listening"));
