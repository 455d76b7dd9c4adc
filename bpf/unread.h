// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Tells which of a function's own connections speak TLS, and to which server.

#pragma once

#include "arrivals_maps.h"
#include "packet.h"

#define TLS_ALERT 0x15
#define TLS_HANDSHAKE 0x16
#define TLS_DATA 0x17
#define TLS_MAJOR 3
#define TLS_CLIENT_HELLO 1
#define TLS_SERVER_NAME 0
// The headers of the record and of the message, the version, and the random bytes.
#define HELLO_FIXED (5 + 4 + 2 + 32)
#define MAX_EXTENSIONS 32
#define RECORD_HEADER 5
// No request is as short as this, but HTTP/2's ping and GOAWAY are.
#define LONGEST_CHATTER 48
// The size of an alert's record, at most, with any cipher but the old CBC ones.
#define SHORT_ALERT 31

// Reads a big-endian number of one or two bytes. Past the packet's end it is 0.
static __always_inline __u32 number_at(struct __sk_buff *skb, __u32 offset, const __u32 size)
{
	__u8 bytes[2] = {};

	bpf_skb_load_bytes(skb, offset, bytes + sizeof(bytes) - size, size);
	return bytes[0] << 8 | bytes[1];
}

// Returns where a ClientHello has the length of its server name, or 0.
__noinline int find_server_name(struct __sk_buff *skb, __u32 at)
{
	at += HELLO_FIXED;
	at += 1 + number_at(skb, at, 1); // the session
	at += 2 + number_at(skb, at, 2); // the ciphers
	at += 1 + number_at(skb, at, 1); // the compression methods
	at += 2;
	for (int i = 0; i < MAX_EXTENSIONS && at + 4 <= skb->len; i++) {
		if (number_at(skb, at, 2) == TLS_SERVER_NAME)
			return at + 4 + 3; // past the list's length and the name's type
		at += 4 + number_at(skb, at + 2, 2);
	}
	return 0;
}

// Takes the first segment that has shown a connection to speak TLS.
static __always_inline void begin_dialogue(struct __sk_buff *skb, const struct packet *p, struct dialogue *d, bool tunnelled)
{
	__u32 at = number_at(skb, p->payload, 1) == TLS_HANDSHAKE ? find_server_name(skb, p->payload) : 0;
	__u64 last = number_at(skb, at, 2) - 1ULL;

	d->sent = p->seq;
	d->tunnelled = tunnelled;
	d->name_length = 0;
	barrier_var(last); // Linux 6.1 learns only from "last + 1" that the length is not 0
	if (at && last < MAX_NAME && !bpf_skb_load_bytes(skb, at + 2, d->name, last + 1))
		d->name_length = last + 1;
}

// TLS that follows another protocol's greeting, as a database's does, is no HTTPS.
static __always_inline enum speech learn_speech(struct __sk_buff *skb, const struct packet *p, enum speech known)
{
	__u8 b[6] = {};

	bpf_skb_load_bytes(skb, p->payload, b, sizeof(b));
	if (b[0] == TLS_HANDSHAKE && b[1] == TLS_MAJOR && b[5] == TLS_CLIENT_HELLO)
		return SPEECH_TLS;
	if (known == SPEECH_UNKNOWN && b[0] == TLS_DATA && b[1] == TLS_MAJOR && b[2] == TLS_MAJOR)
		return SPEECH_TLS;
	if (known == SPEECH_NONE)
		return b[0] == 'C' && b[1] == 'O' && b[2] == 'N' && b[3] == 'N' ? SPEECH_CONNECT : SPEECH_OTHER;
	return known;
}

// Reports whether a segment only keeps a connection alive, or closes it.
static __always_inline bool is_chatter(struct __sk_buff *skb, const struct packet *p)
{
	__u32 bytes = p->end - p->seq, first = RECORD_HEADER + number_at(skb, p->payload + 3, 2);

	if (bytes <= LONGEST_CHATTER)
		return true;
	if (number_at(skb, p->payload, 2) == (TLS_ALERT << 8 | TLS_MAJOR))
		return bytes == first;
	return first <= LONGEST_CHATTER && bytes <= first + SHORT_ALERT; // GOAWAY, and then an alert
}
