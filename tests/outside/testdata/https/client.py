"""Each argument is "URL,TRACEPARENT,UPLOAD_SIZE", and gets one line."""
import sys

import requests

session = requests.Session()
for call in sys.argv[1:]:
    url, traceparent, size = call.split(",")
    try:
        response = session.post(url, headers={"traceparent": traceparent}, data=bytes(int(size)))
        print(response.status_code, response.text.strip())
    except requests.RequestException as error:
        print(error, file=sys.stderr)
        print("error")
