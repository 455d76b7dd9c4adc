package loader

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/linux/inject"
)

// NFTable is the name of our table in the inet family.
const NFTable = "egress_guard"

var nfTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: NFTable}

// LastMadeUpPort is the highest local port that a relay's socket may have.
const LastMadeUpPort = 16

// inetIngress is NF_INET_INGRESS, the hook of one interface. It comes after TC.
const inetIngress = 5

// installNotrack hides the agent's own packets from connection tracking. Those that
// it sends on have been through it once, and NAT would take them for a second
// connection. Those of its relaying sockets have tuples that are made up.
//
// Other programs use the whole mark between them, so each rule asks for a second
// sign. A packet that is hidden as it is sent stays so on its way through lo. Each rule
// ends with accept, which spares the packet the rest of that chain, and of no other. The
// second chain is on lo alone, so that packets from outside do not pay for it. Each packet that
// is sent pays for the first, so that is added only if filtered: see [Datapath.filtered].
//
//	chain output  { meta mark MARK  oif lo  tcp sport <= 16  notrack          # a relay's
//	                meta mark & MARK == MARK  meta priority 6567:*  notrack } # sent on
//	chain ingress { meta mark MARK  tcp dport <= 16  notrack                  # TC has turned these
//	                meta mark MARK  tcp flags & rst == rst  notrack }
func installNotrack(mark uint32, filtered, legacy, replace bool) error {
	const sourcePort, destinationPort = 0, 2
	const syn, rst, ack = 0x02, 0x04, 0x10
	hasBit, onlyBit := metaIs(expr.MetaKeyMARK, mark, mark), metaIs(expr.MetaKeyMARK, math.MaxUint32, mark)
	output := [][]expr.Any{
		slices.Concat(onlyBit, metaIs(expr.MetaKeyOIF, math.MaxUint32, LoopbackIndex), isMadeUp(sourcePort)),
		slices.Concat(hasBit, metaIs(expr.MetaKeyPRIORITY, inject.PriorityMask, inject.Priority)),
	}
	ingress := [][]expr.Any{
		slices.Concat(onlyBit, isMadeUp(destinationPort)),
		slices.Concat(onlyBit, tcpFlagsAre(rst, rst)),
	}
	if legacy { // that agent's packets have only the bit
		output = append(output, slices.Concat(hasBit, tcpFlagsAre(syn|ack, syn)))
		ingress = append(ingress, hasBit)
	}
	lo, err := netlink.LinkByIndex(LoopbackIndex)
	if err != nil {
		return fmt.Errorf("find lo: %w", err)
	}
	onLoopback := rawChain("ingress", nftables.ChainHookRef(inetIngress))
	onLoopback.Device = lo.Attrs().Name
	type chain struct {
		*nftables.Chain
		matches [][]expr.Any
	}
	chains := []chain{{onLoopback, ingress}}
	if filtered {
		chains = append(chains, chain{rawChain("output", nftables.ChainHookOutput), output})
	}

	var conn nftables.Conn
	for _, c := range chains {
		if !replace {
			rules, err := conn.GetRules(nfTable, c.Chain)
			replace = err != nil || len(rules) != len(c.matches)
		}
	}
	if !replace {
		return nil
	}

	conn.AddTable(nfTable)
	for _, c := range chains {
		conn.FlushChain(conn.AddChain(c.Chain))
		for _, match := range c.matches {
			conn.AddRule(&nftables.Rule{Table: nfTable, Chain: c.Chain, Exprs: append(match, &expr.Notrack{}, &expr.Verdict{Kind: expr.VerdictAccept})})
		}
	}
	if err := conn.Flush(); errors.Is(err, unix.EPERM) {
		return fmt.Errorf("add nftables table inet %s (does another program own a table of that name?): %w", NFTable, err)
	} else if err != nil {
		return fmt.Errorf("add nftables table inet %s (the kernel needs nf_tables, nft_ct and CONFIG_NETFILTER_INGRESS): %w", NFTable, err)
	}
	return nil
}

// installNotrack runs in the namespace, and reports whether that now has the output chain.
// After an error the last answer stands, so that a failed repair does not end the guarding.
func (h *Hooks) installNotrack(replace bool) (untracks bool, err error) {
	filtered := h.datapath.filtered()
	if err := installNotrack(h.datapath.mark, filtered, h.datapath.state.hasLegacy(), replace); err != nil {
		return h.ready.Load().untracks, err
	}
	return filtered, nil
}

// filtered reports whether netfilter sees what is sent in the calling thread's namespace. In
// most pods it does not, and so there is no NAT to hide from. Our own output chain counts too.
func (d *Datapath) filtered() bool {
	found, err := d.objects.FindNetfilter.Run(nil)
	return found != 0 || err != nil // the chain is never wrong
}

// lacksOutputChain reports whether the namespace has begun to need the chain since the last
// repair, or that could not add it.
func (h *Hooks) lacksOutputChain() (lacks bool) {
	if !h.ready.Load().untracks {
		_ = h.ns.Do(func() error { lacks = h.datapath.filtered(); return nil }) // if it cannot be entered, it cannot be repaired
	}
	return lacks
}

// rawChain returns a chain that comes before connection tracking.
func rawChain(name string, hook *nftables.ChainHook) *nftables.Chain {
	return &nftables.Chain{Table: nfTable, Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityRaw}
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
