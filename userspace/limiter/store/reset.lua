-- Sets the counts of a trace or a function to zero. Each node that knows the key
-- asks for that, and only the first is obeyed, so a reset grants one new budget.
--
-- KEYS 1  the hash
-- ARGV 1  what tells this reset from others
-- ARGV 2  how long to keep the hash, in milliseconds
if redis.call('HGET', KEYS[1], 'reset') ~= ARGV[1] then
  redis.call('HSET', KEYS[1], 'reset', ARGV[1], 'local', 0, 'global', 0, 'total', 0, 'lifetime', 0)
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
end
return {}
