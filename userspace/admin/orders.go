package admin

import (
	"context"
	"encoding/json"
	"net/http"
	"time"
)

// A Block has all guarded calls of a function refused.
type Block struct {
	// Function is a function's name, or key/value for one value of per.
	Function string    `json:"function"`
	Since    time.Time `json:"since"`
	Until    time.Time `json:"until,omitzero"` // absent if it has no end
}

// An Order is what block, unblock or reset asks of the agent.
type Order struct {
	// Subject is a function or, for a reset, a trace id.
	Subject string `json:"subject"`
	// For is how long a block lasts, or 0 if it has no end.
	For time.Duration `json:"for,omitempty"`
}

// A Receipt says what the agent did about an Order.
type Receipt struct {
	// Block is the one that was made or ended. It is nil if there was none to end.
	Block *Block `json:"block,omitempty"`
	// Trace says that a reset was of a trace, and not of a function.
	Trace bool `json:"trace,omitempty"`
	// Cut counts the connections that were cut on this node.
	Cut int `json:"cut"`
	// Shared says that the store has the order. If there is a store and it does
	// not, StoreError says why.
	Shared     bool   `json:"shared"`
	StoreError string `json:"storeError,omitempty"`
	// Warnings say what else could not be done.
	Warnings []string `json:"warnings,omitempty"`
}

// Orders is what block, unblock and reset ask.
type Orders interface {
	Block(Order) (Receipt, error)
	Unblock(Order) (Receipt, error)
	Reset(Order) (Receipt, error)
}

func handleOrders(mux *http.ServeMux, orders Orders) {
	for path, obey := range map[string]func(Orders, Order) (Receipt, error){
		"/block": Orders.Block, "/unblock": Orders.Unblock, "/reset": Orders.Reset,
	} {
		mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
			var order Order
			if err := json.NewDecoder(r.Body).Decode(&order); err != nil {
				http.Error(w, err.Error(), http.StatusBadRequest)
				return
			}
			receipt, err := obey(orders, order)
			if err != nil {
				http.Error(w, err.Error(), http.StatusUnprocessableEntity)
				return
			}
			reply(w, receipt)
		})
	}
}

// Block has the agent refuse a function's calls, and cut its connections.
func (c Client) Block(ctx context.Context, order Order) (*Receipt, error) {
	return c.post(ctx, "/block", order)
}

// Unblock has the agent end a function's block.
func (c Client) Unblock(ctx context.Context, function string) (*Receipt, error) {
	return c.post(ctx, "/unblock", Order{Subject: function})
}

// Reset has the agent forget the counts of a function or a trace.
func (c Client) Reset(ctx context.Context, subject string) (*Receipt, error) {
	return c.post(ctx, "/reset", Order{Subject: subject})
}

func (c Client) post(ctx context.Context, path string, order Order) (*Receipt, error) {
	body, err := json.Marshal(order)
	if err != nil {
		return nil, err
	}
	var receipt Receipt
	return &receipt, c.ask(ctx, http.MethodPost, path, body, &receipt)
}
