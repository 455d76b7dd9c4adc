package decide

// Allowance is the most bytes that one function may have reserved at a time.
const Allowance = 64 << 20

// The limits on memory, as the metrics name them.
const (
	limitBuffered   = "buffered_bytes"
	LimitNodeMemory = "node_memory"
)

// Reserve takes bytes for buffers, both from the function's allowance and from the
// node's memory. If either lacks them it takes nothing, counts that limit, and reports false.
func (c *Caller) Reserve(bytes int) bool { return c.take(bytes, int64(bytes)) }

// Release gives back bytes that Reserve took, even under an earlier binding.
func (c *Caller) Release(bytes int) { c.giveBack(bytes, int64(bytes)) }

// Occupy is Reserve for memory that counts only against the node's, such as that of
// a connection itself.
func (c *Caller) Occupy(bytes int) bool { return c.take(bytes, 0) }

// Vacate gives back bytes that Occupy took.
func (c *Caller) Vacate(bytes int) { c.giveBack(bytes, 0) }

// Occupied counts bytes that are in use already, and so cannot be refused. A negative number
// gives such bytes back.
func (c *Caller) Occupied(bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.held += bytes
	c.guard.options.Memory.Force(&c.binding.Load().function.account, bytes)
}

// Holds returns how much of the node's memory the caller's function holds.
func (c *Caller) Holds() int { return c.guard.options.Memory.Held(&c.binding.Load().function.account) }

func (c *Caller) take(bytes int, reserved int64) bool {
	limit := ""
	c.mu.Lock()
	switch f := c.binding.Load().function; {
	case f.reserved.Add(reserved) > Allowance && reserved > 0:
		limit = limitBuffered
		f.reserved.Add(-reserved)
	case !c.guard.options.Memory.Take(&f.account, bytes):
		limit = LimitNodeMemory
		f.reserved.Add(-reserved)
	default:
		c.held, c.reserved = c.held+bytes, c.reserved+reserved
	}
	c.mu.Unlock()
	if limit != "" {
		c.CountLimit(limit)
	}
	return limit == ""
}

func (c *Caller) giveBack(bytes int, reserved int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f := c.binding.Load().function
	c.held, c.reserved = c.held-bytes, c.reserved-reserved
	f.reserved.Add(-reserved)
	c.guard.options.Memory.Return(&f.account, bytes)
}

// moveMemory is for a caller that becomes another function's. It needs c.mu.
func (c *Caller) moveMemory(from, to *function) {
	from.reserved.Add(-c.reserved)
	to.reserved.Add(c.reserved)
	c.guard.options.Memory.Move(&from.account, &to.account, c.held)
}
