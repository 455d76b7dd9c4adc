"""A Flask function that calls others through one requests session.

Debian has no OpenTelemetry for Python, so with TRACING set it joins or starts a
trace by itself. ../loop.go describes orders and reports.
"""

import concurrent.futures
import json
import os
import secrets
import sys
import threading
import time

import flask
import requests

app = flask.Flask(__name__)
session = requests.Session()
output = threading.Lock()


def current_trace():
    if "TRACING" not in os.environ:
        return None
    parent = flask.request.headers.get("traceparent")
    return parent.split("-")[1] if parent else secrets.token_hex(16)


def call(order, trace, branch):
    route = order["route"][1:] + order["route"][:1]
    body = dict(order, id=f"{order['id']}{branch}", route=route, hops=order["hops"] - 1, padding="x" * order["pad"])
    headers = {"traceparent": f"00-{trace}-{secrets.token_hex(8)}-01"} if trace else {}
    try:
        response = session.post(f"{order['gateway']}/functions/v1/{route[0]}", json=body, headers=headers)
    except requests.RequestException as error:
        return {"error": str(error)}
    return {"status": response.status_code, "body": response.text}


def work(order, trace):
    width = order["width"] if order["hops"] > 0 and time.time() * 1000 < order["deadline"] else 0
    with concurrent.futures.ThreadPoolExecutor(max(width, 1)) as pool:
        calls = list(pool.map(lambda branch: call(order, trace, branch), range(width)))
    with output:
        print(json.dumps({"id": order["id"], "calls": calls}), flush=True)


@app.get("/functions/v1/<name>")
def visit(name):
    return "ok"


@app.post("/functions/v1/<name>")
def invoke(name):
    order, trace = flask.request.get_json(force=True), current_trace()
    response = flask.make_response("ok")
    if order["wait"]:
        work(order, trace)
    else:
        response.call_on_close(threading.Thread(target=work, args=(order, trace)).start)
    return response


print("listening", file=sys.stderr, flush=True)
