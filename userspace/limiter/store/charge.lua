-- Charges one request to all its budgets, or to none.
--
-- KEYS     the trace's hash, if it is charged; then the function's, if it is.
--          In observe mode each is followed by its enforced twin, only to be read.
-- ARGV 1-4 the local, global, total and lifetime limits: -1 for unlimited, or ''
--          for a budget that is not charged
-- ARGV 5   the ttl. Times are in milliseconds, on this server's clock.
-- ARGV 6   1 in observe mode, else 0
-- ARGV 7-8 how long to keep a trace that is told to wait; whose lifetime is spent
--
-- Returns the budget that refused (1-4, or 0), the wait, the four counts, the
-- time left in the three windows (0: not open), and the end of the local one.
local LOCAL, LIFETIME = 1, 4
local COUNT = { 'local', 'global', 'total' }
local END = { 'local_end', 'global_end', 'total_end' }

local ttl, twin = tonumber(ARGV[5]), tonumber(ARGV[6])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local traced = ARGV[LOCAL] ~= ''

-- Returns a window's count and end, or zeros if it is not open.
local function window(key, b)
  local fields = redis.call('HMGET', key, COUNT[b], END[b])
  local count, ends = tonumber(fields[1]) or 0, tonumber(fields[2]) or 0
  if count <= 0 or ends <= now then return 0, 0 end
  return count, ends
end

local function exceeds(b, count)
  local limit = tonumber(ARGV[b])
  return limit >= 0 and count >= limit
end

local spent, wait = 0, 0
local keys, own, used, ends = {}, {}, { 0, 0, 0, 0 }, { 0, 0, 0 }
for b = 1, 3 do
  if ARGV[b] ~= '' then
    local k = b == LOCAL and 1 or #KEYS - twin
    keys[b] = KEYS[k]
    own[b], ends[b] = window(KEYS[k], b)
    used[b] = own[b]
    local left = own[b] > 0 and ends[b] - now or ttl
    if twin == 1 then
      local count, twin_end = window(KEYS[k + 1], b)
      if count > 0 then used[b], left = used[b] + count, math.min(left, twin_end - now) end
    end
    if exceeds(b, used[b]) and left > wait then spent, wait = b, left end
  end
end
if traced then
  own[LIFETIME] = tonumber(redis.call('HGET', KEYS[1], 'lifetime')) or 0
  used[LIFETIME] = own[LIFETIME] + (twin == 1 and tonumber(redis.call('HGET', KEYS[2], 'lifetime')) or 0)
  if exceeds(LIFETIME, used[LIFETIME]) then spent, wait = LIFETIME, 0 end
end

-- A server that is out of memory refuses only a script's first write, and only
-- if that could grow it. So HSET comes first, and the rest cannot fail halfway.
if spent == 0 then
  for b = 1, 3 do
    if keys[b] then
      if own[b] == 0 then ends[b] = now + ttl end
      used[b] = used[b] + 1
      if b == LOCAL then
        used[LIFETIME] = used[LIFETIME] + 1
        redis.call('HSET', keys[b], COUNT[b], own[b] + 1, END[b], ends[b], 'lifetime', own[LIFETIME] + 1)
      else
        redis.call('HSET', keys[b], COUNT[b], own[b] + 1, END[b], ends[b])
      end
      if b == LOCAL or own[b] == 0 then redis.call('PEXPIRE', keys[b], ttl) end
    end
  end
elseif traced then
  redis.call('PEXPIRE', KEYS[1], spent == LIFETIME and ARGV[8] or ARGV[7])
end

return {
  spent, wait, used[1], used[2], used[3], used[4],
  math.max(ends[1] - now, 0), math.max(ends[2] - now, 0), math.max(ends[3] - now, 0), ends[LOCAL],
}
