// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Shows the agent what arrives at functions, and when they send on TLS connections.
// Both go into one ring, whose order therefore says "it received this, and then sent".
//
//   on_arrival    copies a segment of an accepted connection before the function can
//                 read it, and holds it if it may be part of an unread call
//   on_departure  reports sends, which begin the holding, and copies responses
//
// The links are not pinned, so with no agent all arrivals pass.

#include "arrivals_maps.h"
#include "covered.h"
#include "kernel.h"
#include "packet.h"
#include "unread.h"

#define DROP 0
#define PASS 1
#define CHECKSUM_UNNECESSARY 1
#define CHECKSUM_PARTIAL 3
#define MAX_CGROUP_DEPTH 32
#define CRLF ('\r' << 8 | '\n')
#define SECOND 1000000000ULL

// Events that are in no hurry wake the agent once there are this many bytes.
#define EVENTS_WAKE (256 << 10)
// Past this, responses are left out, so that they take no room from requests.
#define EVENTS_BUSY (EVENTS_SIZE / 4)
// Past this, each function has only its share of the rest.
#define EVENTS_CROWDED (EVENTS_SIZE / 2)
#define EVENTS_SHARE (160 << 10)
// An agent that has not read the ring for this long after it was woken counts as gone.
#define PATIENCE (2 * SECOND)
// The sizes that events have in the ring. On lo, TCP may send two segments of 64 KiB as one.
#define TINY_EVENT 512
#define SMALL_EVENT 2048
#define LARGE_EVENT (18 << 10)
#define HUGE_EVENT (65 << 10)
#define DOUBLE_EVENT (129 << 10)
#define MAX_COPY (DOUBLE_EVENT - sizeof(struct event))
// A listener has no next sequence number. The event reports one that is this far behind the
// segment, so the agent does not assume that the function has any earlier byte.
#define UNKNOWN_LAG (1 << 30)
// How many bytes a connection may send before they are reported for their own sake.
#define WORTH_REPORTING (256 << 10)

// A segment of a function's, and all that is known of it.
struct sighting {
	struct packet p;
	struct bpf_sock *sk;
	struct tcp_sock *tp;
	struct owner owner;
	struct function *function;
	struct control *control;
};

// Returns the deepest selected cgroup around the packet's socket, or 0.
__noinline __u64 selected_ancestor(struct __sk_buff *skb)
{
	for (int level = MAX_CGROUP_DEPTH - 1; level >= 0; level--) {
		__u64 id = bpf_skb_ancestor_cgroup_id(skb, level);

		if (id && bpf_map_lookup_elem(&owners, &id))
			return id;
	}
	return 0;
}

static __always_inline bool identify(struct __sk_buff *skb, struct sighting *s)
{
	__u64 cgroup = cgroup_of_socket(s->tp);
	const struct owner *owner = bpf_map_lookup_elem(&owners, &cgroup);
	__u32 only = 0;

	if (!owner) {
		cgroup = selected_ancestor(skb);
		owner = bpf_map_lookup_elem(&owners, &cgroup);
	}
	if (!owner)
		return false;
	s->owner = *owner;
	s->function = bpf_map_lookup_elem(&functions, &s->owner.function);
	if (!s->function)
		return false;
	s->control = bpf_map_lookup_elem(&controls, &only);
	return s->control;
}

static __always_inline bool has_stopped_sending(struct bpf_sock *sk)
{
	const __u32 states = 1 << BPF_TCP_FIN_WAIT1 | 1 << BPF_TCP_FIN_WAIT2 | 1 << BPF_TCP_CLOSING | 1 << BPF_TCP_LAST_ACK | 1 << BPF_TCP_CLOSE;

	return states >> sk->state & 1;
}

// Tells whether a socket was accepted or has connected. It may have no flow.
static __always_inline enum role role_of(struct __sk_buff *skb, struct bpf_sock *sk, const struct flow *flow)
{
	bool listens = sk->state == BPF_TCP_LISTEN;
	struct bpf_sock *listener;
	struct tuple own;
	enum role *role;

	// on_call gives a socket its speech at the SYN.
	if (sk->state == BPF_TCP_SYN_SENT || (!listens && flow && flow->speech != SPEECH_UNKNOWN))
		return ROLE_CLIENT;
	// A socket that has closed may have left its flow, and is not worth new storage.
	role = bpf_sk_storage_get(&roles, sk, NULL, has_stopped_sending(sk) ? 0 : BPF_SK_STORAGE_GET_F_CREATE);
	if (!role)
		return ROLE_UNKNOWN;
	if (listens) {
		*role = ROLE_SERVER;
	} else if (*role == ROLE_UNKNOWN) { // the connection is older than this program
		*role = ROLE_CLIENT;
		read_dialled(skb, sk, &own);
		if ((listener = listener_at(skb, &own.src, own.sport))) {
			*role = ROLE_SERVER;
			bpf_sk_release(listener);
		}
	}
	return *role;
}

static __always_inline bool expects_calls(const struct sighting *s)
{
	return s->control->acting && !s->owner.ignores && s->control->sends != s->control->settled;
}

// Reports whether the agent still reads the ring, so that a segment may wait for it.
static __always_inline bool is_attended(struct control *control)
{
	__u64 now = bpf_ktime_get_coarse_ns(), woken = control->woken;

	if (!woken)
		control->woken = now;
	else if ((__s64)(now - woken) > (__s64)PATIENCE)
		control->lapsed = true;
	return !control->lapsed;
}

static __always_inline __u32 event_size(__u32 copied)
{
	__u32 size = sizeof(struct event) + copied;

	if (size <= SMALL_EVENT)
		return size <= TINY_EVENT ? TINY_EVENT : SMALL_EVENT;
	if (size <= HUGE_EVENT)
		return size <= LARGE_EVENT ? LARGE_EVENT : HUGE_EVENT;
	return DOUBLE_EVENT;
}

// Keeps a function that fills the ring from filling it for the others too.
static __always_inline bool has_share(struct function *f, __u32 length)
{
	if (bpf_ringbuf_query(&events, BPF_RB_AVAIL_DATA) <= EVENTS_CROWDED)
		return true;
	if (bpf_ringbuf_query(&events, BPF_RB_CONS_POS) >= f->queued_until) {
		f->queued_until = bpf_ringbuf_query(&events, BPF_RB_PROD_POS);
		f->queued = 0;
	}
	f->queued += event_size(length);
	return f->queued <= EVENTS_SHARE;
}

static __always_inline void submit(void *event, struct control *control, bool urgent)
{
	bool due = urgent || bpf_ringbuf_query(&events, BPF_RB_AVAIL_DATA) > EVENTS_WAKE;
	bool wake = due && __sync_lock_test_and_set(&control->asleep, 0);

	bpf_ringbuf_submit(event, wake ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
}

// Writes an event with the packet's first bytes. The verifier needs `size` to be a constant.
static __always_inline bool write_sized(struct __sk_buff *skb, const struct event *header, struct control *control,
					bool urgent, const __u32 size)
{
	struct event *event = bpf_ringbuf_reserve(&events, size, 0);
	__u64 last = header->copied - 1;

	if (!event)
		return false;
	barrier_var(last);
	if (last >= size - sizeof(*event) || bpf_skb_load_bytes(skb, 0, event + 1, last + 1)) {
		bpf_ringbuf_discard(event, BPF_RB_NO_WAKEUP);
		return false;
	}
	*event = *header;
	submit(event, control, urgent);
	return true;
}

// As a global function this is verified once, and not for each way that leads to it.
__noinline int write_event(struct __sk_buff *skb, const struct event *header, int urgent)
{
	__u32 only = 0, size;
	struct control *control = bpf_map_lookup_elem(&controls, &only);

	if (!header || !control)
		return false;
	size = sizeof(*header) + header->copied;
	if (size <= TINY_EVENT)
		return write_sized(skb, header, control, urgent, TINY_EVENT);
	if (size <= SMALL_EVENT)
		return write_sized(skb, header, control, urgent, SMALL_EVENT);
	if (size <= LARGE_EVENT)
		return write_sized(skb, header, control, urgent, LARGE_EVENT);
	if (size <= HUGE_EVENT)
		return write_sized(skb, header, control, urgent, HUGE_EVENT);
	return write_sized(skb, header, control, urgent, DOUBLE_EVENT);
}

static __always_inline bool report(struct __sk_buff *skb, const struct sighting *s, enum event_kind kind, __u32 copied, bool urgent)
{
	struct tcp_sock *tp = s->tp;
	struct event event = {
		.kind = kind,
		.function = s->owner.function,
		.cgroup = cgroup_of_socket(s->tp),
		.copied = copied < MAX_COPY ? copied : MAX_COPY,
		.length = skb->len,
		.rcv_nxt = s->p.seq - UNKNOWN_LAG,
		.snd_nxt = s->p.ack,
		.write_seq = s->p.ack,
		.tuple = s->p.tuple,
	};

	if (s->sk->state != BPF_TCP_LISTEN) {
		event.rcv_nxt = tp->rcv_nxt;
		event.snd_nxt = tp->snd_nxt;
		event.write_seq = tp->write_seq;
		event.connected = true;
	}
	if (kind == EVENT_HELD) {
		__u8 summed = BPF_CORE_READ_BITFIELD_PROBED((struct sk_buff *)skb, ip_summed);

		event.netns = netns_of(skb);
		event.checked = summed == CHECKSUM_UNNECESSARY || summed == CHECKSUM_PARTIAL;
	}
	return has_share(s->function, event.copied) && write_event(skb, &event, urgent);
}

// The agent sends a segment on by lo, which needs a namespace that it has prepared.
static __always_inline bool can_send_on(struct __sk_buff *skb, const struct sighting *s)
{
	return is_covered(skb, netns_of(skb), LOOPBACK_IFINDEX) && !s->sk->bound_dev_if && !link_local(s->p.tuple.src);
}

// Returns the order for a segment's flow. Most nodes have none at all.
static __always_inline struct order order_for(struct __sk_buff *skb, const struct sighting *s, bool opens)
{
	const struct order *found = NULL;
	struct inbound inbound;

	if (!s->control->orders)
		return (struct order){};
	inbound = (struct inbound){.cgroup = cgroup_of_socket(s->tp), .tuple = s->p.tuple};
	if (opens) // the ports may have served an earlier connection
		bpf_map_delete_elem(&orders, &inbound);
	else
		found = bpf_map_lookup_elem(&orders, &inbound);
	return found ? *found : (struct order){};
}

static __always_inline int on_request(struct __sk_buff *skb, struct sighting *s)
{
	const struct packet *p = &s->p;
	struct order order = order_for(skb, s, p->flags & TCP_SYN);
	__u32 bytes = p->end - p->seq, copied = skb->len;
	bool hold;

	if (p->flags & (TCP_SYN | TCP_RST)) {
		hold = false;
	} else if (order.treatment == TREAT_REFUSED) {
		report(skb, s, EVENT_HELD, p->payload, true);
		return DROP; // the function's socket is gone, and its listener would answer with a reset
	} else if (order.treatment == TREAT_REFUSING) {
		hold = true;
	} else if (!bytes && !(p->flags & TCP_FIN)) {
		return PASS;
	} else if (!bytes || (__u64)(p->seq - order.from) + bytes <= order.length) {
		hold = false;
		copied = p->payload;
	} else {
		hold = order.treatment == TREAT_USUAL && expects_calls(s) && can_send_on(skb, s);
	}

	if (hold && is_attended(s->control)) {
		if (skb->len <= MAX_COPY)
			report(skb, s, EVENT_HELD, copied, true);
		return DROP; // the agent sends it on, or else TCP repeats it
	}
	if (!report(skb, s, EVENT_PASSED, copied, false)) {
		if (is_attended(s->control))
			return DROP; // a sender that outruns the agent is made to slow down
		s->control->lost = true;
	}
	if (bytes)
		__sync_fetch_and_add(&s->function->arrivals, 1);
	return PASS;
}

SEC("cgroup_skb/ingress")
int on_arrival(struct __sk_buff *skb)
{
	struct sighting s = {.sk = skb->sk};

	if (!(s.tp = as_tcp(s.sk)) || role_of(skb, s.sk, flow_of(s.sk, cookie_of(s.tp))) != ROLE_SERVER || !parse_tcp(skb, 0, &s.p))
		return PASS;
	// TCP ignores a SYN on an open connection.
	if (s.p.flags & TCP_SYN && (s.p.flags & TCP_ACK || s.sk->state != BPF_TCP_LISTEN))
		return PASS;
	if (!identify(skb, &s))
		return PASS;
	if (skb->priority == PRIORITY_RELEASED && skb->ingress_ifindex == LOOPBACK_IFINDEX) {
		__sync_fetch_and_add(&s.function->arrivals, 1);
		return PASS;
	}
	return on_request(skb, &s);
}

// Reports a send to the agent if a request has arrived since the connection's last
// report, because the send may be a call for that request. Other sends are only added up,
// and reported now and then.
static __always_inline void report_send(struct __sk_buff *skb, const struct sighting *s, struct dialogue *d)
{
	__u64 arrivals = s->function->arrivals, now = bpf_ktime_get_coarse_ns();
	bool news = d->arrivals != arrivals;
	bool begins = news && !s->owner.ignores && !expects_calls(s);
	const struct endpoint *asked;
	struct send *send;
	__u64 socket;

	if ((!news && d->bytes < WORTH_REPORTING && now - d->reported_at < SECOND) || is_chatter(skb, &s->p))
		return;
	if (!has_share(s->function, sizeof(*send)) || !(send = bpf_ringbuf_reserve(&events, sizeof(*send), 0)))
		return; // the next segment tries again
	send->event = (struct event){.kind = EVENT_SEND, .function = s->owner.function, .cgroup = cgroup_of_socket(s->tp)};
	send->bytes = d->bytes;
	read_dialled(skb, s->sk, &send->event.tuple);
	socket = cookie_of(s->tp);
	if ((asked = bpf_map_lookup_elem(&balanced, &socket))) {
		send->event.tuple.dst = asked->address;
		send->event.tuple.dport = asked->port;
	}
	send->tunnelled = d->tunnelled;
	send->name_length = d->name_length;
	bpf_probe_read_kernel(send->name, sizeof(send->name), d->name);
	submit(send, s->control, begins); // if no call can follow, the agent ends the holding at once

	d->arrivals = arrivals;
	d->reported_at = now;
	d->bytes = 0;
	// The holding of arrivals begins here, because the agent would begin it too late. The
	// count goes up after the event is written, so the agent has read every send that it
	// settles.
	if (news && !s->owner.ignores)
		__sync_fetch_and_add(&s->control->sends, 1);
}

static __always_inline void on_call(struct __sk_buff *skb, struct sighting *s, struct flow *flow)
{
	const struct packet *p = &s->p;
	struct dialogue *d;
	enum speech before;

	if (!flow && !(flow = store_flow(s->sk)))
		return;
	if (p->flags & TCP_SYN) {
		flow->speech = SPEECH_NONE;
		return;
	}
	before = flow->speech;
	if (before != SPEECH_TLS && before != SPEECH_OTHER)
		flow->speech = learn_speech(skb, p, before);
	if (flow->speech != SPEECH_TLS || !(d = bpf_sk_storage_get(&dialogues, s->sk, NULL, BPF_SK_STORAGE_GET_F_CREATE)))
		return;
	if (before != SPEECH_TLS)
		begin_dialogue(skb, p, d, before == SPEECH_CONNECT);
	if (!d->reported_at || after(p->end, d->sent)) { // not a retransmission
		d->bytes += p->end - p->seq;
		d->sent = p->end;
	}
	if (identify(skb, s) && s->control->acting)
		report_send(skb, s, d);
}

// A refusal must not land inside a response, so the agent follows them all: the
// connection that brings a refused call was often opened long before any was expected.
// Under `traces: inherited` they also show which requests are still being served.
static __always_inline void on_response(struct __sk_buff *skb, struct sighting *s)
{
	enum treatment treatment;
	__u32 copied = skb->len;

	if (s->p.end == s->p.seq || !identify(skb, s) || (s->owner.ignores && !s->owner.inherits))
		return;
	treatment = order_for(skb, s, false).treatment;
	if (treatment == TREAT_UNHELD && !s->owner.inherits)
		return;
	if (treatment == TREAT_REFUSING) {
		report(skb, s, EVENT_RESPONSE, copied, true);
		return;
	}
	if (bpf_ringbuf_query(&events, BPF_RB_AVAIL_DATA) > EVENTS_BUSY)
		return;
	// Most long segments lie within a body, which the agent skips. One that ends a chunk does not.
	if (event_size(copied) > LARGE_EVENT && number_at(skb, skb->len - 2, 2) != CRLF)
		copied = SMALL_EVENT - sizeof(struct event);
	report(skb, s, EVENT_RESPONSE, copied, false);
}

SEC("cgroup_skb/egress")
int on_departure(struct __sk_buff *skb)
{
	struct sighting s = {.sk = skb->sk};
	struct flow *flow;
	struct tuple own;

	if (!(s.tp = as_tcp(s.sk)))
		return PASS;
	flow = flow_of(s.sk, give_cookie(skb, s.tp));
	if (flow && flow->speech == SPEECH_OTHER && s.sk->state != BPF_TCP_SYN_SENT && s.sk->state != BPF_TCP_LISTEN)
		return PASS; // a call that is not TLS has nothing more to report
	if (!parse_tcp(skb, 0, &s.p) || (s.p.end == s.p.seq && !(s.p.flags & TCP_SYN)))
		return PASS;
	switch (role_of(skb, s.sk, flow)) {
	case ROLE_CLIENT:
		on_call(skb, &s, flow);
		break;
	case ROLE_SERVER:
		read_dialled(skb, s.sk, &own); // the packet has been through NAT
		s.p.tuple = reversed(&own);
		on_response(skb, &s);
		break;
	default:
		break;
	}
	return PASS;
}

char LICENSE[] SEC("license") = "Dual BSD/GPL";
