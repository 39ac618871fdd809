package main

import (
	"context"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/paging"
)

type onceKeysCommands struct {
	List   onceKeysListCommand   `cmd:"" help:"List the keys that 'doyen once' has recorded."`
	Delete onceKeysDeleteCommand `cmd:"" help:"Forget recorded keys, so that the job runs again for them."`
}

func (onceKeysCommands) Help() string {
	return formatExamples("doyen once-keys list invoices", "doyen once-keys delete invoices 2027-01-31")
}

type onceKeysListCommand struct {
	Name string `arg:"" optional:"" help:"The job. Left out, every job's keys are listed."`
	jsonFlag
}

func (onceKeysListCommand) Help() string {
	return formatExamples("doyen once-keys list", "doyen once-keys list invoices --json")
}

type onceKeyRow struct {
	Name     string    `json:"name"`
	Key      string    `json:"key"`
	Recorded time.Time `json:"recorded,omitzero"`
	Identity string    `json:"identity"`
}

func (r onceKeyRow) formatCells() []string {
	return []string{r.Name, r.Key, formatLocalTime(r.Recorded), r.Identity}
}

func (c *onceKeysListCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	keys, err := paging.CollectRows((*pb.ListOnceKeysResponse).GetKeys, func(from string) (*pb.ListOnceKeysResponse, error) {
		return api.ListOnceKeys(ctx, &pb.ListOnceKeysRequest{Name: c.Name, From: from})
	})
	if err != nil {
		return err
	}
	return writeList(g.stdout, c.jsonFlag, "NAME KEY RECORDED IDENTITY", mapSlice(keys, func(k *pb.OnceKey) onceKeyRow {
		return onceKeyRow{k.Name, k.Key, decodeTime(k.Recorded), k.Identity}
	}))
}

type onceKeysDeleteCommand struct {
	Name string  `arg:"" help:"The job."`
	Key  *string `arg:"" optional:"" help:"The key. Left out, all of the job's keys are deleted."`
	jsonFlag
}

func (onceKeysDeleteCommand) Help() string {
	return formatExamples("doyen once-keys delete invoices 2027-01-31", "doyen once-keys delete retired-job")
}

func (c *onceKeysDeleteCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	var deletedCount uint32
	for hasMore := true; hasMore; {
		batch, err := api.DeleteOnceKeys(ctx, &pb.DeleteOnceKeysRequest{Name: c.Name, Key: c.Key, RequestId: newRequestID()})
		if err != nil {
			return err
		}
		deletedCount, hasMore = deletedCount+batch.Deleted, batch.More
	}
	if c.JSON {
		return writeJSON(g.stdout, map[string]uint32{"deleted": deletedCount})
	}
	return writeLine(g.stdout, "Deleted %s of %s.", formatCount(deletedCount, "key"), c.Name)
}
