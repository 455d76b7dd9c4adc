package loader

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// NFTable is the name of our table in the inet family.
const NFTable = "egress_guard"

var nfTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: NFTable}

// installNotrack hides the agent's own packets from connection tracking. Those that
// it sends on have been through it once, and NAT would take them for a second
// connection. Those of its relaying sockets have tuples that are made up.
//
//	chain prerouting { meta mark & MARK == MARK  iif lo  notrack }
//	chain output     { meta mark & MARK == MARK  oif lo  notrack
//	                   meta mark & MARK == MARK  tcp flags & (syn|ack) == syn  notrack }
func installNotrack(mark uint32, replace bool) error {
	const tcpFlags, syn, ack = 13, 0x02, 0x10
	word := func(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
	onLoopback := func(way expr.MetaKey) []expr.Any {
		return []expr.Any{&expr.Meta{Key: way, Register: 1}, &expr.Cmp{Register: 1, Data: word(LoopbackIndex)}}
	}
	chains := []struct {
		name    string
		hook    *nftables.ChainHook
		matches [][]expr.Any
	}{
		{"prerouting", nftables.ChainHookPrerouting, [][]expr.Any{onLoopback(expr.MetaKeyIIF)}},
		{"output", nftables.ChainHookOutput, [][]expr.Any{onLoopback(expr.MetaKeyOIF), {
			&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
			&expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_TCP}},
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: tcpFlags, Len: 1},
			&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{syn | ack}, Xor: []byte{0}},
			&expr.Cmp{Register: 1, Data: []byte{syn}},
		}}},
	}
	marked := []expr.Any{
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: word(mark), Xor: word(0)},
		&expr.Cmp{Register: 1, Data: word(mark)},
	}

	var conn nftables.Conn
	for _, c := range chains {
		if !replace {
			rules, err := conn.GetRules(nfTable, &nftables.Chain{Name: c.name})
			replace = err != nil || len(rules) != len(c.matches)
		}
	}
	if !replace {
		return nil
	}

	conn.AddTable(nfTable)
	for _, c := range chains {
		chain := conn.AddChain(&nftables.Chain{
			Table: nfTable, Name: c.name, Type: nftables.ChainTypeFilter, Hooknum: c.hook, Priority: nftables.ChainPriorityRaw,
		})
		conn.FlushChain(chain)
		for _, match := range c.matches {
			conn.AddRule(&nftables.Rule{Table: nfTable, Chain: chain, Exprs: slices.Concat(marked, match, []expr.Any{&expr.Notrack{}})})
		}
	}
	if err := conn.Flush(); errors.Is(err, unix.EPERM) {
		return fmt.Errorf("add nftables table inet %s (does another program own a table of that name?): %w", NFTable, err)
	} else if err != nil {
		return fmt.Errorf("add nftables table inet %s (the kernel needs nf_tables and nft_ct): %w", NFTable, err)
	}
	return nil
}

func removeNotrack() error {
	var conn nftables.Conn
	conn.DelTable(nfTable)
	return ignore(conn.Flush(), unix.ENOENT)
}
