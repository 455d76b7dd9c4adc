// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Holds the requests of functions until the agent has charged them. The two ends
// of a connection talk to each other. In the order in which it meets the programs:
//
//   on_dial      notes its address, if a socket load balancer is about to change that
//   on_connect   refuses it if it is one too many, or if no agent runs under deny
//   on_egress    decides whether it is guarded, and gives it a slot
//   on_transmit  passes what the slot allows, and brings the rest to the agent
//   on_ingress   shows the agent where the responses end
//   on_receive   brings the server's packets to the agent, after a takeover
//   on_release   ends its use of the slot

#include "relay.h"
#include "responses.h"
#include "sockets.h"

static __always_inline int hold(struct __sk_buff *skb, const struct connection *c, const struct packet *p, bool answered)
{
	bool held = answered || goes_past(p, c->slot->next);

	if (!held && !(c->slot->wishes & WISH_ACKS))
		return TC_ACT_UNSPEC; // an ACK, a body, or a retransmission of what was allowed
	if (!report(skb, c, p, held ? RECORD_HELD : RECORD_ACK, p->payload + (held ? p->end - p->seq : 0), true) && held)
		tally(c->slot->function, TALLY_RING_FULL);
	if (answered && p->flags & TCP_RST)
		end_slot(c->flow, c->slot); // this is the socket's last packet
	// A redirect to no interface frees the packet, and TCP takes it as sent. TCX has no
	// verdict that does this.
	return held ? bpf_redirect(0, 0) : TC_ACT_UNSPEC;
}

// Returns the mode of a socket's packets.
static __always_inline enum mode mode_of(const struct connection *c)
{
	if (c->slot)
		return c->slot->mode;
	if (c->flow && c->flow->state == FLOW_RELAYED)
		return MODE_RELAYED;
	if (c->flow && c->flow->state == FLOW_DOOMED)
		return MODE_DOOMED;
	return MODE_FREE;
}

// TC_ACT_UNSPEC leaves a packet to the programs behind ours.
static __always_inline int on_transmit(struct __sk_buff *skb, __u32 link_header)
{
	enum sender sender = SENDER_FUNCTION;
	struct connection c = {.sk = skb->sk};
	struct relay *relay = NULL;
	struct packet p = {};
	enum mode mode;

	if (skb->ingress_ifindex || skb->priority == PRIORITY_RELEASED)
		return TC_ACT_UNSPEC; // it is only passing through
	// Two agents that prepare a namespace at once may both attach this program.
	if (skb->tc_index == TO_SERVER || skb->tc_index == TO_FUNCTION)
		return TC_ACT_UNSPEC; // it has been turned already
	if ((c.tp = as_tcp(c.sk))) {
		c.flow = flow_of(c.sk, cookie_of(c.tp));
		c.slot = slot_of(c.flow);
	}

	mode = mode_of(&c);
	if (!c.tp || mode == MODE_FREE || mode == MODE_LOST) {
		if (!c.tp && is_answer(skb, c.sk))
			return send_back(skb, link_header);
		// A relay's packets may come from its sockets on lo, from a server on lo, from
		// a socket that has closed, or from the agent, which sends on what it held.
		if (!c.tp || c.sk->state == BPF_TCP_SYN_SENT || skb->ifindex == LOOPBACK_IFINDEX)
			relay = find_relay(skb, link_header, &p, &sender);
		if (!relay)
			return c.tp && is_diverted(skb, c.sk, c.tp, link_header, &p) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
	} else if (!parse_tcp(skb, link_header, &p)) {
		return TC_ACT_UNSPEC; // a tunnel has wrapped it, after the interface that it entered by
	} else if (mode == MODE_HOLD || mode == MODE_ANSWERED) {
		return c.slot ? hold(skb, &c, &p, mode == MODE_ANSWERED) : TC_ACT_SHOT;
	} else {
		__u64 socket = cookie_of(c.tp);

		if (mode == MODE_RELAYED)
			relay = bpf_map_lookup_elem(&relays, &socket);
		if (!relay || relay->ended)
			return reset(skb, c.sk, &p, c.slot && c.slot->wishes & WISH_ANSWERED ? c.slot->next : p.seq);
		follow_next_hop(skb, &p, relay);
	}
	return turn(skb, &p, relay, sender);
}

// Attached only in the namespaces where a connection has been taken over.
static __always_inline int on_receive(struct __sk_buff *skb, __u32 link_header)
{
	struct packet p = {};
	struct relay *relay;
	enum sender sender;

	if (skb->tc_index == TO_FUNCTION) {
		bpf_skb_change_type(skb, PACKET_HOST); // the interface's address may have changed
		skb->tc_classid = TO_FUNCTION;         // the kernel makes this the tc_index
		return TC_ACT_OK;
	}
	if (skb->vlan_present)
		return TC_ACT_UNSPEC; // it comes again, on its VLAN's interface
	relay = find_relay(skb, link_header, &p, &sender);
	return relay && sender == SENDER_SERVER ? turn(skb, &p, relay, SENDER_SERVER) : TC_ACT_UNSPEC;
}

SEC("tc")
int on_transmit_ethernet(struct __sk_buff *skb)
{
	return on_transmit(skb, ETH_HLEN);
}

SEC("tc")
int on_receive_ethernet(struct __sk_buff *skb)
{
	return on_receive(skb, ETH_HLEN);
}

// These two are for devices with no link header, such as tun and WireGuard.

SEC("tc")
int on_transmit_ip(struct __sk_buff *skb)
{
	return on_transmit(skb, 0);
}

SEC("tc")
int on_receive_ip(struct __sk_buff *skb)
{
	return on_receive(skb, 0);
}

// The loader tries this first, to learn whether the others may cast. It is never attached.
SEC("tc")
int try_cast(struct __sk_buff *skb)
{
	return CAST(skb, sk_buff) ? TC_ACT_UNSPEC : TC_ACT_SHOT;
}

char LICENSE[] SEC("license") = "Dual BSD/GPL";
