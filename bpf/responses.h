// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// The cgroup program that sees what servers send. That goes straight to the
// function. The agent gets a copy of as much as it needs to know whose turn it is.

#pragma once

#include "relay.h"
#include "sockets.h"

// How far into a response the end of its head is looked for.
#define HEAD_SCAN 1024
// A segment up to this size is copied whole, and in no hurry.
#define SHORT_SEGMENT 1900
// A sequence number this far ahead is outside any window.
#define MAX_WINDOW (1 << 30)

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u8[HEAD_SCAN]);
} scratch SEC(".maps");

// Returns the length of the head at offset if it has a Content-Length, or else 0.
// The body of such a response need not be copied. A wrong answer does no harm: the
// agent knows what was left out, and stops following if it needed that.
__noinline int sized_head(struct __sk_buff *skb, __u32 offset)
{
	const __u64 lower = 0x2020202020202020, content = 0x2d746e65746e6f63, length = 0x3a6874676e656c;
	__u32 only = 0;
	__u8 *text = bpf_map_lookup_elem(&scratch, &only);
	__u64 differs = ~0ULL;

	if (!text || bpf_skb_load_bytes(skb, offset, text, HEAD_SCAN))
		return 0;
	for (int i = 0; i < HEAD_SCAN - 16; i++) {
		if (text[i] != '\n')
			continue;
		const __u64 *line = (const __u64 *)&text[i + 1];
		if (text[i + 1] == '\r')
			return differs ? 0 : i + 3;
		if (!(((line[0] | lower) ^ content) | ((line[1] | lower) ^ length) << 8)) // "content-", "length:"
			differs = 0;
	}
	return 0;
}

// An HTTP/2 server may speak first, and the proxy has to see what it says.
static __always_inline bool starts_like_settings(struct __sk_buff *skb, const struct packet *p)
{
	__u8 h[9];

	// A short frame of type 4, with no flags, on stream 0.
	return !bpf_skb_load_bytes(skb, p->payload, h, sizeof(h)) && h[3] == 4 && !(h[0] | h[4] | h[5] | h[6] | h[7] | h[8]);
}

// Notes that the server's bytes up to `end` reach the function, unless the slot is
// frozen. The agent freezes it by an exchange on the same word. So if that
// succeeds, it knows exactly which bytes the function can ever get from the server.
static __always_inline bool let_through(struct slot *slot, __u32 end)
{
	for (int tries = 0; tries < 3; tries++) {
		__u64 passed = *(volatile __u64 *)&slot->passed;

		if (!after(end, passed))
			return true;
		if (passed & FROZEN)
			return false;
		if (__sync_val_compare_and_swap(&slot->passed, passed, end) == passed)
			return true;
	}
	return false;
}

// Reports whether TCP will take no byte of a segment. Another CPU may move the window
// meanwhile, so its size is read first: that can only make it seem to reach further.
static __always_inline bool outside_window(struct tcp_sock *tp, const struct packet *p)
{
	__u32 window = *(volatile __u32 *)&tp->rcv_wnd;
	__u32 received = *(volatile __u32 *)&tp->rcv_nxt;

	return after(p->seq, received + window + tp->mss_cache) || after(received - MAX_WINDOW, p->seq);
}

static __always_inline int on_response(struct __sk_buff *skb, struct connection *c, const struct packet *p, enum mode mode)
{
	struct slot *slot = c->slot;
	enum wish wishes = slot->wishes;
	enum record_kind kind = RECORD_COPY;
	bool has_bytes = p->end != p->seq, urgent = wishes & (WISH_PROMPT | WISH_ACKS);
	__u32 length = skb->len;

	if (mode != MODE_ANSWERED && p->flags & (TCP_SYN | TCP_RST))
		return ALLOW;
	if (mode != MODE_ANSWERED && outside_window(c->tp, p))
		return mode == MODE_HOLD ? ALLOW : REFUSE;

	// If later bytes have overtaken it, it is too late to keep the greeting from the function.
	if (wishes & WISH_GREETING && p->seq == slot->wanted && starts_like_settings(skb, p))
		__sync_val_compare_and_swap(&slot->passed, p->seq, p->seq | FROZEN);
	if (mode == MODE_ANSWERED || ((has_bytes || p->flags & TCP_FIN) && !let_through(slot, p->end + (p->flags & TCP_FIN)))) {
		kind = RECORD_WITHHELD;
		urgent = true;
	} else if (mode != MODE_HOLD) {
		return REFUSE; // the function does not talk to the server any more
	} else if (!has_bytes || !(wishes & WISH_COPIES) || !after(p->end, slot->wanted)) {
		if (!(wishes & WISH_ACKS))
			return ALLOW;
		length = p->payload;
	} else if (length > SHORT_SEGMENT) {
		int head = wishes & WISH_BRIEF && p->seq == slot->wanted ? sized_head(skb, p->payload) : 0;

		if (head > 0)
			length = p->payload + head;
		else
			urgent = true; // the sooner the agent knows the length, the less is copied
		if (length > MAX_FRAME)
			length = MAX_FRAME;
	}

	// With no agent, nobody is going to take it over. The next one finds out what it has missed.
	if (!agent_alive())
		return kind == RECORD_COPY || end_holding(slot, MODE_LOST) ? ALLOW : REFUSE;
	// If there is no room for a copy, the server is made to slow down, and to repeat it.
	if (!report(skb, c, p, kind, length, urgent)) {
		tally(slot->function, TALLY_RING_FULL);
		return REFUSE;
	}
	return kind == RECORD_COPY ? ALLOW : REFUSE;
}

// Reports whether the agent may have spoken in the server's place, so that the server's own
// bytes would land in the wrong place.
static __always_inline bool is_cut_off(const struct slot *slot, enum mode mode)
{
	return mode == MODE_RELAYED || mode == MODE_ANSWERED || (mode == MODE_DOOMED && slot->passed & FROZEN);
}

SEC("cgroup_skb/ingress")
int on_ingress(struct __sk_buff *skb)
{
	struct connection c = {.sk = skb->sk};
	struct packet p = {};
	enum mode mode;

	if (!(c.tp = as_tcp(c.sk)) || !(c.flow = flow_of(c.sk, cookie_of(c.tp))))
		return ALLOW;
	c.slot = slot_of(c.flow);
	if (!c.slot)
		return c.flow->state != FLOW_RELAYED || skb->tc_index == TO_FUNCTION ? ALLOW : REFUSE;
	if (c.slot->orphaned && !has_unread_bytes(c.slot, c.tp->write_seq - 1)) { // the last is its FIN
		end_slot(c.flow, c.slot);
		return ALLOW;
	}

	mode = *(volatile enum mode *)&c.slot->mode;
	if (mode != MODE_HOLD && (!is_cut_off(c.slot, mode) || skb->tc_index == TO_FUNCTION))
		return ALLOW;
	return parse_tcp(skb, 0, &p) ? on_response(skb, &c, &p, mode) : ALLOW;
}

// The on_ingress in force. This map is pinned: see maps.h for what that demands.
struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, __u32);
	__type(value, __u32);
} ingress SEC(".maps");

// Attached to each selected cgroup, where it stays when the agents change.
SEC("cgroup_skb/ingress")
int on_tap(struct __sk_buff *skb)
{
	bpf_tail_call(skb, &ingress, 0);
	return ALLOW;
}
