package decide

import (
	"hash/maphash"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"egress-guard/userspace/wire/trace"
)

func TestTheIndexKeepsTheTracesOfOneBucketApart(t *testing.T) {
	x := &index{seed: maphash.MakeSeed()}
	ids := []trace.ID{numbered(0)}
	bucket := x.link(ids[0])
	for n := 1; len(ids) < 4; n++ {
		if x.link(numbered(n)) == bucket {
			ids = append(ids, numbered(n))
		}
	}

	rapid.Check(t, func(r *rapid.T) {
		*bucket = nil
		want := map[trace.ID][]*sighting{}
		takeOne := func(r *rapid.T) *sighting {
			id := rapid.SampledFrom(ids).Draw(r, "trace")
			if len(want[id]) == 0 {
				r.Skip("the trace has no sighting")
			}
			at := rapid.IntRange(0, len(want[id])-1).Draw(r, "sighting")
			seen := want[id][at]
			want[id] = slices.Delete(want[id], at, at+1)
			return seen
		}
		r.Repeat(map[string]func(*rapid.T){
			"add": func(r *rapid.T) {
				seen := &sighting{id: rapid.SampledFrom(ids).Draw(r, "trace")}
				x.add(seen)
				want[seen.id] = slices.Insert(want[seen.id], 0, seen)
			},
			"remove": func(r *rapid.T) { x.remove(takeOne(r)) },
			"move first": func(r *rapid.T) {
				seen := takeOne(r)
				x.moveFirst(seen)
				want[seen.id] = slices.Insert(want[seen.id], 0, seen)
			},
			"": func(r *rapid.T) {
				for _, id := range ids {
					var got []*sighting
					for seen := x.first(id); seen != nil; seen = seen.sibling {
						got = append(got, seen)
					}
					if !slices.Equal(got, want[id]) {
						r.Fatalf("trace %s has the sightings %v, want %v", id, got, want[id])
					}
				}
			},
		})
	})
}
