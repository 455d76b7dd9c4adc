package loader

import "errors"

// Tally counts what the kernel did with a function's traffic that no agent saw.
// It survives crashes and upgrades.
type Tally struct {
	Direct      uint64 // connections made while no agent ran
	Denied      uint64 // refused under onAgentDown: deny
	Unguardable uint64 // connections that could not be guarded
	QUICRefused uint64 // datagrams to port 443
	RingFull    uint64 // segments left to their retransmission
}

// Tallies returns the tallies of those functions that have any.
func (d *Datapath) Tallies(functions []string) (map[string]Tally, error) {
	var (
		names   = byID(functions)
		tallies = map[string]Tally{}
		key     gateTallyKey
		count   uint64
	)
	entries := d.objects.Tallies.Iterate()
	for entries.Next(&key, &count) {
		name, ok := names[key.Function]
		if !ok {
			continue
		}
		t := tallies[name]
		switch key.Kind {
		case gateTallyKindTALLY_DIRECT:
			t.Direct = count
		case gateTallyKindTALLY_DENIED:
			t.Denied = count
		case gateTallyKindTALLY_UNGUARDABLE:
			t.Unguardable = count
		case gateTallyKindTALLY_QUIC_REFUSED:
			t.QUICRefused = count
		case gateTallyKindTALLY_RING_FULL:
			t.RingFull = count
		}
		tallies[name] = t
	}
	return tallies, entries.Err()
}

// OpenConnections returns how many of a function's connections have a slot.
func (d *Datapath) OpenConnections(function string) int {
	var usage gateUsage
	_ = d.objects.Usages.Lookup(functionID(function), &usage) // one that has had none has no entry
	return int(usage.Open)
}

// PruneTallies drops what is kept for all but these functions.
func (d *Datapath) PruneTallies(functions []string) error {
	names := byID(functions)
	gone := func(function uint64) bool {
		_, ok := names[function]
		return !ok
	}
	return errors.Join(
		deleteIf(d.objects.Tallies, func(key gateTallyKey, _ uint64) bool { return gone(key.Function) }),
		deleteIf(d.objects.Usages, func(function uint64, usage gateUsage) bool { return usage.Open == 0 && gone(function) }),
	)
}

func byID(functions []string) map[uint64]string {
	names := make(map[uint64]string, len(functions))
	for _, name := range functions {
		names[functionID(name)] = name
	}
	return names
}
