package membership

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// ErrClusterRunning rejects a restore while a peer stores another log.
var ErrClusterRunning = errors.New("a restore needs the old cores stopped and every data directory empty")

// ErrNotBootstrapNode means that another peer will bootstrap the cluster. It occurs in every normal start.
var ErrNotBootstrapNode = errors.New("to bootstrap the cluster")

// PlanBootstrap decides an empty core's next step from responses, which are in the order of self.Peers. It
// returns the voters to bootstrap with, nil if there is a cluster to join, or the reason to wait.
//
// Bootstrap requires that every peer responds, is empty and lists the same peers, so a core that lost its
// disk cannot create a second log while another core may store the original log. Exactly one peer bootstraps:
// the first with a backup to restore, or else the first in the list.
func PlanBootstrap(self *pb.CoreStatus, responses []PeerResponse) (voters []Address, err error) {
	// A core with a backup may join only a cluster that was bootstrapped from the same backup.
	canJoin := self.GetRestore() == "" || slices.ContainsFunc(responses, func(response PeerResponse) bool {
		return response.Status.GetLastIndex() > 0 && response.Status.GetRestore() == self.GetRestore()
	})
	var clusterExists bool
	var clusterID string
	for _, response := range responses {
		if response.Status.GetLastIndex() == 0 {
			continue
		}
		if !canJoin {
			return nil, fmt.Errorf("%w, but %s holds a log: stop it, or drop --restore to join it", ErrClusterRunning, response.Addr)
		}
		if id := response.Status.GetClusterId(); id != "" {
			if clusterID != "" && clusterID != id {
				return nil, errors.New("--peers lists cores of two different clusters: list only one")
			}
			clusterID = id
		}
		clusterExists = true
	}
	if clusterExists {
		return nil, nil
	}

	bootstrapNode, addrByName := responses[0], map[string]string{}
	for _, response := range responses {
		if response.Err != nil {
			return nil, fmt.Errorf("waiting for peer %s, as a new cluster needs all of --peers: %w", response.Addr, response.Err)
		}
		address := NewAddress(response.Status)
		restore, selectedRestore := response.Status.GetRestore(), bootstrapNode.Status.GetRestore()
		switch name := address.ID.Name(); {
		case !slices.Equal(response.Status.GetPeers(), self.GetPeers()):
			return nil, fmt.Errorf("peer %s has --peers %q and this core %q: give every core the same list",
				response.Addr, strings.Join(response.Status.GetPeers(), ","), strings.Join(self.GetPeers(), ","))
		case addrByName[name] != "":
			return nil, fmt.Errorf("peers %s and %s are both named %s: list each core once, each with its own --name", addrByName[name], response.Addr, name)
		case restore != "" && selectedRestore == "":
			bootstrapNode = response
		case restore != "" && restore != selectedRestore:
			return nil, fmt.Errorf("peers %s and %s differ in --restore or --epoch-floor: give them the same, or give them to one core only", bootstrapNode.Addr, response.Addr)
		}
		addrByName[address.ID.Name()] = response.Addr
		voters = append(voters, address)
	}
	switch {
	case !slices.Contains(voters, NewAddress(self)):
		return nil, fmt.Errorf("--peers does not list this core: add %s on every core", self.GetAddress())
	case bootstrapNode.Status.GetId() != self.GetId():
		return nil, fmt.Errorf("waiting for peer %s %w", bootstrapNode.Addr, ErrNotBootstrapNode)
	}
	return voters, nil
}
