package loader

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/linux/inject"
)

// NFTable is the name of our table in the inet family.
const NFTable = "egress_guard"

var nfTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: NFTable}

// LastMadeUpPort is the highest local port that a relay's socket may have.
const LastMadeUpPort = 16

// installNotrack hides the agent's own packets from connection tracking. Those that
// it sends on have been through it once, and NAT would take them for a second
// connection. Those of its relaying sockets have tuples that are made up.
//
// Other programs use the whole mark between them, so each rule asks for a second
// sign. A packet that is hidden as it is sent stays so on its way through lo. Each rule
// ends with accept, which spares the packet the rest of that chain, and of no other.
//
//	chain output     { meta mark MARK  oif lo  tcp sport <= 16  notrack          # a relay's
//	                   meta mark & MARK == MARK  meta priority 6567:*  notrack } # sent on
//	chain prerouting { meta mark MARK  iif lo  tcp dport <= 16  notrack          # TC has turned these
//	                   meta mark MARK  iif lo  tcp flags & rst == rst  notrack }
func (d *Datapath) installNotrack(replace bool) error {
	const sourcePort, destinationPort = 0, 2
	const syn, rst, ack = 0x02, 0x04, 0x10
	var (
		hasBit, onlyBit = metaIs(expr.MetaKeyMARK, d.mark, d.mark), metaIs(expr.MetaKeyMARK, math.MaxUint32, d.mark)
		toLo, fromLo    = metaIs(expr.MetaKeyOIF, math.MaxUint32, LoopbackIndex), metaIs(expr.MetaKeyIIF, math.MaxUint32, LoopbackIndex)
	)
	output := [][]expr.Any{
		slices.Concat(onlyBit, toLo, isMadeUp(sourcePort)),
		slices.Concat(hasBit, metaIs(expr.MetaKeyPRIORITY, inject.PriorityMask, inject.Priority)),
	}
	prerouting := [][]expr.Any{
		slices.Concat(onlyBit, fromLo, isMadeUp(destinationPort)),
		slices.Concat(onlyBit, fromLo, tcpFlagsAre(rst, rst)),
	}
	if d.state.hasLegacy() { // that agent's packets have only the bit
		output = append(output, slices.Concat(hasBit, tcpFlagsAre(syn|ack, syn)))
		prerouting = append(prerouting, slices.Concat(hasBit, fromLo))
	}
	chains := []struct {
		name    string
		hook    *nftables.ChainHook
		matches [][]expr.Any
	}{
		{"prerouting", nftables.ChainHookPrerouting, prerouting},
		{"output", nftables.ChainHookOutput, output},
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
			conn.AddRule(&nftables.Rule{Table: nfTable, Chain: chain, Exprs: append(match, &expr.Notrack{}, &expr.Verdict{Kind: expr.VerdictAccept})})
		}
	}
	if err := conn.Flush(); errors.Is(err, unix.EPERM) {
		return fmt.Errorf("add nftables table inet %s (does another program own a table of that name?): %w", NFTable, err)
	} else if err != nil {
		return fmt.Errorf("add nftables table inet %s (the kernel needs nf_tables and nft_ct): %w", NFTable, err)
	}
	return nil
}

func metaIs(key expr.MetaKey, mask, value uint32) []expr.Any {
	word := func(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
	match := []expr.Any{&expr.Meta{Key: key, Register: 1}}
	if mask != math.MaxUint32 {
		match = append(match, &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: word(mask), Xor: word(0)})
	}
	return append(match, &expr.Cmp{Register: 1, Data: word(value & mask)})
}

// tcpField loads a field of the TCP header, and goes on with test.
func tcpField(offset, size uint32, test ...expr.Any) []expr.Any {
	return append([]expr.Any{
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		&expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_TCP}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: size},
	}, test...)
}

func isMadeUp(port uint32) []expr.Any {
	return tcpField(port, 2, &expr.Cmp{Op: expr.CmpOpLte, Register: 1, Data: []byte{0, LastMadeUpPort}})
}

func tcpFlagsAre(mask, value byte) []expr.Any {
	const offset = 13
	return tcpField(offset, 1,
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{mask}, Xor: []byte{0}},
		&expr.Cmp{Register: 1, Data: []byte{value}})
}

func removeNotrack() error {
	var conn nftables.Conn
	conn.DelTable(nfTable)
	return ignore(conn.Flush(), unix.ENOENT)
}
