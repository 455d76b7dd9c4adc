// For Node, Deno and Bun. Each argument is "URL,TRACEPARENT,UPLOAD_SIZE", and gets one line.
import https from "node:https";
import process from "node:process";

const ways = {
  async fetch(url, headers, body) {
    const response = await fetch(url, { method: "POST", headers, body });
    return `${response.status} ${await response.text()}`;
  },
  https: (url, headers, body) =>
    new Promise((resolve, reject) => {
      const request = https.request(url, { method: "POST", headers }, (response) => {
        let text = "";
        response.on("data", (chunk) => (text += chunk));
        response.on("end", () => resolve(`${response.statusCode} ${text}`));
      });
      request.on("error", reject).end(body);
    }),
};

const [way, ...calls] = process.argv.slice(2);
for (const call of calls) {
  const [url, traceparent, size] = call.split(",");
  const line = await ways[way](url, { traceparent }, new Uint8Array(Number(size))).catch((error) => {
    console.error(error);
    return "error";
  });
  console.log(line.trim());
}
