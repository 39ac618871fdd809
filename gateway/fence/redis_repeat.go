package fence

import (
	"hash/maphash"
	"sync/atomic"
)

const (
	redisRecheckError = "DOYEN_RECHECK the token needs the full check"

	// redisRepeatCheck takes the arguments of RedisCheckToken. It accepts only a token that
	// RedisCheckToken would accept without a write. Redis hashes the script of every EVAL, so a lease's
	// later writes are faster with this shorter script.
	redisRepeatCheck = `do
local key, epoch = table.remove(KEYS, 1), table.remove(ARGV, 1)
local group_epoch, named = table.remove(ARGV, 1):gsub(':named$', '')
group_epoch = tonumber(group_epoch)
local ok, prefix, index = redis.call('GET', key) == epoch, key:match('^(.*#)(.*)}$')
if ok and prefix then
local group = redis.pcall('HMGET', prefix .. '}', 'epoch', 'count')
local stored = tonumber(group[1]) or 0
ok = group.err and group.err:find('attempted to access') and not prefix:find('}') or not group.err and
stored <= tonumber(epoch) and (stored > group_epoch or stored == group_epoch and (stored == 0 or tonumber(group[2]) > tonumber(named == 0 and index:match('^[1-9]%d?%d?%d?%d?$') or 0)))
end
if not ok then return redis.error_reply('` + redisRecheckError + `') end
end
`
)

// acceptedRedisTokens holds hashes of the tokens that a RedisGuard accepted recently. It only
// selects the script to try first, so a collision or an eviction affects only latency.
var (
	acceptedRedisTokens [4096]atomic.Uint64
	tokenHashSeed       = maphash.MakeSeed()
)

func findAcceptedTokenSlot(token Token) (slot *atomic.Uint64, hash uint64) {
	hash = maphash.Comparable(tokenHashSeed, token)
	return &acceptedRedisTokens[hash%uint64(len(acceptedRedisTokens))], hash
}
