"""A function that calls its peer on every request, with urllib or curl.

It answers with the status of that call, followed by the peer's answer.
"""

import http.server
import socketserver
import subprocess
import sys
import urllib.error
import urllib.request

client, peer = sys.argv[1:]


def with_urllib(url, headers):
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return b"%d %s" % (response.status, response.read())


def with_curl(url, headers):
    command = ["curl", "--silent", "--write-out", "%{http_code}", url]
    for name, value in headers.items():
        command += ["--header", f"{name}: {value}"]
    output = subprocess.check_output(command)
    return output[-3:] + b" " + output[:-3]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        left = int(self.path[1:])
        traceparent = self.headers["traceparent"]
        call = {"urllib": with_urllib, "curl": with_curl}[client]
        body = call(f"{peer}/{left - 1}", {"traceparent": traceparent} if traceparent else {}) if left else b""
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


# http.server's own server would look its name up in DNS.
with socketserver.ThreadingTCPServer(("", 8080), Handler) as server:
    print("listening", flush=True)
    server.serve_forever()
