-- Arguments: the length of the path, how many requests to pipeline, a Connection
-- field and a traceparent.

function init(args)
  local one = wrk.format("GET", "/" .. string.rep("a", tonumber(args[1])), {Connection = args[3], traceparent = args[4]})
  local batch = string.rep(one, tonumber(args[2]))
  request = function() return batch end
end

function done(summary)
  print(string.format("result: %d %d", summary.requests, summary.errors.status))
end
