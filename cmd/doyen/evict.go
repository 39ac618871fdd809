package main

import (
	"context"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

type evictCommand struct {
	workerArgs
	jsonFlag
}

func (evictCommand) Help() string {
	return "For a worker that does not respond to a drain. Its session expires within one TTL, and everything that the session holds, " +
		"in any group or lock, then passes on. The command does not wait. " +
		"A live process joins again with a new session, and gets nothing while its old handlers run; drain it to keep it out.\n\n" +
		formatExamples("doyen evict w1", "doyen evict orders w1 --json")
}

type evictResult struct {
	Worker   string `json:"worker"`
	Sessions uint32 `json:"sessions"`
}

func (c *evictCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	groupName, worker, err := c.parseNames()
	if err != nil {
		return err
	}
	request := &pb.EvictWorkerRequest{Group: groupName, Mode: c.mode(), Worker: worker, RequestId: newRequestID()}
	if groupName != "" {
		group, err := groupArg{groupName, c.modeFlag}.getGroup(ctx, api)
		if err != nil {
			return err
		}
		request.Mode, request.GroupUid = group.Mode, group.Uid
	}
	response, err := api.EvictWorker(ctx, request)
	if err != nil {
		return err
	}
	return c.writeResult(g.stdout, evictResult{worker, response.Sessions}, "Evicted %s (%s). What it holds passes on within one TTL.", worker, formatCount(response.Sessions, "session"))
}
