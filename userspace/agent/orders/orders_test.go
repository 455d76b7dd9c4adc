package orders

import (
	"bytes"
	"testing"
	"time"
)

var noon = time.Date(2026, 3, 2, 12, 0, 0, 0, time.UTC)

func merge(t *testing.T, into Book, encoded []byte, now time.Time) []Order {
	t.Helper()
	news, err := into.Merge(encoded, now)
	if err != nil {
		t.Fatal(err)
	}
	return news
}

func TestAnUnblockWinsOverAClockThatIsAhead(t *testing.T) {
	ahead, behind := Book{}, Book{}
	ahead.Give(Order{Kind: Block, Subject: "a", Since: noon}, noon.Add(time.Minute).In(time.FixedZone("east", 3600)))
	stale := ahead.Encode()
	merge(t, behind, stale, noon)
	if len(behind.Holding(noon)) != 1 {
		t.Fatalf("the block did not arrive: %v", behind)
	}

	behind.Give(Order{Kind: Block, Subject: "a", Until: noon}, noon)
	merge(t, behind, stale, noon)
	merge(t, ahead, behind.Encode(), noon)
	if len(ahead.Holding(noon)) != 0 || !bytes.Equal(ahead.Encode(), behind.Encode()) {
		t.Errorf("want equal books with no block, got %v and %v", ahead, behind)
	}
}

func TestAResetIsNewsOnce(t *testing.T) {
	giver, hearer := Book{}, Book{}
	giver.Give(Order{Kind: ResetFunction, Subject: "a"}, noon)
	heard := 0
	for _, later := range []time.Duration{0, time.Second, 2 * resetMemory, 3 * resetMemory} {
		heard += len(merge(t, hearer, giver.Encode(), noon.Add(later)))
	}
	if heard != 1 || len(hearer) != 0 {
		t.Errorf("heard it %d times, and kept %v", heard, hearer)
	}
}

func TestTheStoredFormatIsRead(t *testing.T) {
	const stored = `[{"kind":"block","subject":"a","given":"2026-03-02T12:00:00Z","since":"2026-03-02T12:00:00Z"},` +
		`{"kind":"block","subject":"b","given":"2026-03-02T12:00:00Z","since":"2026-03-02T12:00:00Z","until":"2026-03-02T13:00:00Z"}]`
	book := Book{}
	merge(t, book, []byte(stored), noon)
	if got := string(book.Encode()); got != stored || len(book.Holding(noon)) != 2 {
		t.Errorf("got %s", got)
	}
	later := noon.Add(2 * Memory)
	if merge(t, book, nil, later); len(book) != 1 || !book.Block("a").Holds(later) {
		t.Errorf("want only the block with no end, got %v", book)
	}
	if _, err := book.Merge([]byte("{"), noon); err == nil {
		t.Error("a broken book was accepted")
	}
}
