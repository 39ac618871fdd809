package routing

import (
	"errors"
	"maps"
	"sync"
	"time"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/endpointsharding"
	"google.golang.org/grpc/balancer/pickfirst"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"
)

const (
	resolverScheme = "doyen"
	balancerName   = "doyen_owner"
	serviceConfig  = `{"loadBalancingConfig": [{"` + balancerName + `": {}}]}`
	// addressIdleTimeout is how long an address stays resolved after its last call.
	addressIdleTimeout = time.Minute
)

var errConnecting = errors.New("the connection is not ready")

func init() { balancer.Register(ownerBalancerBuilder{}) }

// ownerResolver resolves to the owners that were called recently. Its cost thus depends on neither
// the partition count nor the workers that a client never calls.
type ownerResolver struct {
	*manual.Resolver

	mu           sync.Mutex
	lastUseTimes map[string]time.Time // by address
	lastScanTime time.Time
}

func newOwnerResolver() *ownerResolver {
	return &ownerResolver{Resolver: manual.NewBuilderWithScheme(resolverScheme), lastUseTimes: map[string]time.Time{}}
}

// useAddress adds address if it is new, and removes idle addresses. gRPC lets the calls in flight
// to a removed address finish.
func (r *ownerResolver) useAddress(address string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	_, isResolved := r.lastUseTimes[address]
	r.lastUseTimes[address] = now
	if isResolved && now.Sub(r.lastScanTime) < addressIdleTimeout {
		return
	}
	r.lastScanTime = now
	maps.DeleteFunc(r.lastUseTimes, func(_ string, lastUseTime time.Time) bool { return now.Sub(lastUseTime) > addressIdleTimeout })
	var state resolver.State
	for address := range r.lastUseTimes {
		state.Endpoints = append(state.Endpoints, resolver.Endpoint{Addresses: []resolver.Address{{Addr: address}}})
	}
	r.UpdateState(state)
}

// ownerBalancerBuilder builds a balancer that has one pick_first child for each address.
type ownerBalancerBuilder struct{}

func (ownerBalancerBuilder) Name() string { return balancerName }

func (ownerBalancerBuilder) Build(conn balancer.ClientConn, options balancer.BuildOptions) balancer.Balancer {
	return endpointsharding.NewBalancer(pickerInstaller{conn}, options, balancer.Get(pickfirst.Name).Build, endpointsharding.Options{DisableAutoReconnect: true})
}

// pickerInstaller replaces the round-robin picker of endpointsharding with an ownerPicker.
type pickerInstaller struct{ balancer.ClientConn }

func (p pickerInstaller) UpdateState(state balancer.State) {
	picker := ownerPicker{}
	for _, child := range endpointsharding.ChildStatesFromPicker(state.Picker) {
		picker[child.Endpoint.Addresses[0].Addr] = child.State.Picker
	}
	p.ClientConn.UpdateState(balancer.State{ConnectivityState: state.ConnectivityState, Picker: picker})
}

// addressKey is the context key of an attempt's address.
type addressKey struct{}

// ownerPicker has the picker of each address.
type ownerPicker map[string]balancer.Picker

// Pick fails instead of waiting for a connection, because the owner may change meanwhile. The
// picker of an idle child starts to connect.
func (p ownerPicker) Pick(info balancer.PickInfo) (balancer.PickResult, error) {
	address, _ := info.Ctx.Value(addressKey{}).(string)
	child := p[address]
	if child == nil {
		return balancer.PickResult{}, pickError{errConnecting}
	}
	result, err := child.Pick(info)
	switch {
	case errors.Is(err, balancer.ErrNoSubConnAvailable):
		return result, pickError{errConnecting}
	case err != nil:
		return result, pickError{err}
	}
	return result, nil
}

// pickError has a status, so gRPC returns it unchanged, even with grpc.WaitForReady.
type pickError struct{ error }

func (e pickError) GRPCStatus() *status.Status { return status.New(codes.Unavailable, e.Error()) }
