package batch

// Flow identifies items whose order is preserved. A backlog is served equally between tenants, and
// then between each tenant's flows.
type Flow struct{ Tenant, ID uint64 }

// quantumBytes is how much a flow dequeues in one round. The item that reaches it may be larger.
const quantumBytes = 4 << 10

// roundRobin is a two-level round-robin queue. The zero value is empty.
type roundRobin[T any] struct {
	tenantOrder []uint64
	flowOrder   map[uint64][]uint64 // the ids of each tenant's non-empty flows
	items       map[Flow][]T
}

func (r *roundRobin[T]) isEmpty() bool { return len(r.tenantOrder) == 0 }

func (r *roundRobin[T]) pushItem(flow Flow, item T) {
	if r.isEmpty() {
		r.flowOrder, r.items = map[uint64][]uint64{}, map[Flow][]T{}
	}
	items := r.items[flow]
	r.items[flow] = append(items, item)
	if len(items) > 0 {
		return
	}
	if len(r.flowOrder[flow.Tenant]) == 0 {
		r.tenantOrder = append(r.tenantOrder, flow.Tenant)
	}
	r.flowOrder[flow.Tenant] = append(r.flowOrder[flow.Tenant], flow.ID)
}

// popItems offers items to accept in round-robin order, until it declines one, which stays queued.
func (r *roundRobin[T]) popItems(accept func(T) (size int, isAccepted bool)) {
	for !r.isEmpty() {
		tenant := r.tenantOrder[0]
		flowIDs := r.flowOrder[tenant]
		flow := Flow{tenant, flowIDs[0]}
		items := r.items[flow]
		for roundBytes := 0; len(items) > 0 && roundBytes < quantumBytes; popFront(&items) {
			size, isAccepted := accept(items[0])
			if !isAccepted {
				r.items[flow] = items
				return
			}
			roundBytes += size
		}
		popFront(&flowIDs)
		popFront(&r.tenantOrder)
		if len(items) > 0 {
			r.items[flow], flowIDs = items, append(flowIDs, flow.ID)
		} else {
			delete(r.items, flow)
		}
		if len(flowIDs) > 0 {
			r.flowOrder[tenant], r.tenantOrder = flowIDs, append(r.tenantOrder, tenant)
		} else {
			delete(r.flowOrder, tenant)
		}
	}
	*r = roundRobin[T]{}
}

// popFront removes the first element of list, and clears it so that it can be garbage collected.
func popFront[T any](list *[]T) {
	clear((*list)[:1])
	*list = (*list)[1:]
}
