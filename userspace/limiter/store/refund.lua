-- Takes back a trace's charge, after a total in another Cluster slot refused it.
--
-- KEYS 1  the trace's hash
-- ARGV 1  the end of the window that was charged
-- ARGV 2  how long to keep a trace that is told to wait
local fields = redis.call('HMGET', KEYS[1], 'local', 'local_end', 'lifetime')
local count, lifetime = tonumber(fields[1]) or 0, tonumber(fields[3]) or 0
if lifetime <= 1 then return { redis.call('DEL', KEYS[1]) } end
if tonumber(fields[2]) == tonumber(ARGV[1]) then count = count - 1 end
redis.call('HSET', KEYS[1], 'local', count, 'lifetime', lifetime - 1)
return { redis.call('PEXPIRE', KEYS[1], ARGV[2]) }
