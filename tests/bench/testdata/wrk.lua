-- Arguments: a mode (same-trace, new-traces or close) and a trace id.

local format, head, tail, serial = string.format, nil, nil, 0

-- Both keep-alive modes build each request here, so that they cost the client
-- the same and their rates can be compared.
function init(args)
  local mode, trace = args[1], args[2]
  local step = mode == "new-traces" and 1 or 0
  head = "GET " .. wrk.path .. " HTTP/1.1\r\nHost: origin.test\r\nUser-Agent: wrk\r\nAccept: */*\r\n"
    .. "traceparent: 00-" .. trace:sub(1, 24)
  tail = "-00f067aa0ba902b7-01\r\n" .. (mode == "close" and "Connection: close\r\n" or "") .. "\r\n"
  request = function()
    serial = serial + step
    return format("%s%08x%s", head, serial, tail)
  end
end

function done(summary)
  local e = summary.errors
  print(format("result: %d %d %d %d", summary.requests, summary.duration, e.status,
    e.connect + e.read + e.write + e.timeout))
end
