package proxy

import "egress-guard/userspace/guard"

func (c *conn) serveTLS(client, upstream *leg) {
	c.caller.CountConnection(guard.TLS)
	c.relay(client, upstream)
}

func (c *conn) serveHTTP2(client, upstream *leg) {
	c.countOpaque()
	c.relay(client, upstream)
}
