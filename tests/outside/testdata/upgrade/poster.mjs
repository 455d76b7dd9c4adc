// Makes keep-alive POSTs to a URL from several loops, until SIGTERM. Node repeats
// none of them, so it exits with 1 at the first that meets a reset or a close.
import http from "node:http";
import https from "node:https";
import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";

const url = process.argv[2];
const module = url.startsWith("https:") ? https : http;
const agent = new module.Agent({ keepAlive: true });
const mostPosts = 100_000;
let stopping = false;
process.on("SIGTERM", () => (stopping = true));

const post = (path) =>
  new Promise((resolve, reject) => {
    const request = module.request(url + path, { method: "POST", agent }, (response) => {
      response.on("error", reject).on("end", () => resolve(response.statusCode));
      response.resume();
    });
    request.on("error", reject).end("pay");
  });

async function expect(path, status) {
  const got = await post(path);
  if (got !== status) throw new Error(`POST ${path}: got ${got}, want ${status}`);
}

// With this argument, some calls are refused, which makes the connections relayed.
const mixesInRefusals = process.argv[3] === "refusals";
let answered = 0;

async function loop() {
  for (let i = 0; !stopping && i < mostPosts; i++) {
    if (mixesInRefusals && i % 20 === 0) await expect("/refused", 429);
    await expect("/", 200);
    answered++;
    await sleep(2);
  }
}

await Promise.all([loop(), loop(), loop(), loop()]);
console.log(answered);
agent.destroy();
