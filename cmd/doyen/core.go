package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/core/backup"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

type coreCommands struct {
	Core []string `placeholder:"ADDR" help:"Cores to talk to directly, for when no edge is up."`

	Members coreMembersCommand `cmd:"" help:"List the cores."`
	Remove  coreRemoveCommand  `cmd:"" help:"Take a core out of the cluster for good."`
	Backup  coreBackupCommand  `cmd:"" help:"Save the ledger to a file."`
}

func (coreCommands) Help() string {
	return formatExamples("doyen core members", "doyen core backup doyen.bak")
}

// addAdvice appends the next step to an UNAVAILABLE error.
func (c *coreCommands) addAdvice(err error) error {
	switch {
	case errs.GetCode(err) != pb.Code_UNAVAILABLE:
		return err
	case len(c.Core) == 0:
		return fmt.Errorf("%w; --core ADDR asks a core directly", err)
	}
	return fmt.Errorf("%w; check that the cores are running, and that --core gives their --listen addresses", err)
}

// newClient directs api to the --core addresses, if any.
func (c *coreCommands) newClient(api *apiClient) pb.CoreClient {
	api.cores = c.Core
	return pb.NewCoreClient(api)
}

type coreMembersCommand struct{ jsonFlag }

func (coreMembersCommand) Help() string {
	return formatExamples("doyen core members", "doyen core members --core 127.0.0.1:7400 --json")
}

type coreRow struct {
	Name    string `json:"name"`
	Leader  bool   `json:"leader"`
	Voter   bool   `json:"voter"`
	Healthy bool   `json:"healthy"`
	Lag     uint64 `json:"lag"`
	Address string `json:"address"`
	Raft    string `json:"raft_address"`
	Problem string `json:"problem"`
	Format  uint32 `json:"format"`
	ID      string `json:"id"`
}

func newCoreRow(m *pb.CoreMember) coreRow {
	return coreRow{
		Name: m.Name, Leader: m.Leader, Voter: m.Voter, Healthy: m.Healthy, Lag: m.Lag,
		Address: m.Address, Raft: m.RaftAddress, Problem: m.Problem, Format: m.Format, ID: m.Id,
	}
}

func (m coreRow) formatCells() []string {
	role := "non-voter"
	if m.Leader {
		role = "leader"
	} else if m.Voter {
		role = "voter"
	}
	return []string{m.Name, role, formatYesNo(m.Healthy), formatUint(m.Lag), m.Address, m.Raft, m.Problem}
}

func (c *coreMembersCommand) Run(ctx context.Context, g *globals, api *apiClient, cores *coreCommands) error {
	list, err := cores.newClient(api).CoreMembers(ctx, new(pb.CoreMembersRequest))
	if err != nil {
		return cores.addAdvice(err)
	}
	return writeList(g.stdout, c.jsonFlag, "NAME ROLE HEALTHY LAG ADDRESS RAFT PROBLEM", mapSlice(list.Members, newCoreRow))
}

type coreRemoveCommand struct {
	Name string `arg:"" help:"The core's name or id."`
}

func (coreRemoveCommand) Help() string {
	return "It is refused unless a majority of the remaining voters are healthy.\n\n" + formatExamples("doyen core remove c3")
}

func (c *coreRemoveCommand) Run(ctx context.Context, g *globals, api *apiClient, cores *coreCommands) error {
	response, err := cores.newClient(api).RemoveCore(ctx, &pb.RemoveCoreRequest{Name: c.Name})
	if err != nil {
		return cores.addAdvice(err)
	}
	return writeLine(g.stdout, "Removed the core %s. Stop its process if that still runs.", response.Removed.GetName())
}

type coreBackupCommand struct {
	File  string `arg:"" help:"Where to save it."`
	Force bool   `help:"Replace the file even if it is another cluster's backup, or no backup."`
	jsonFlag
}

func (coreBackupCommand) Help() string {
	return "The file appears only once it is whole and verified. 'doyen-core --restore' reads it. " +
		"An existing file is replaced only if it is empty or a backup with the same cluster id.\n\n" +
		formatExamples("doyen core backup doyen.bak", "doyen core backup doyen.bak --core 127.0.0.1:7400")
}

func (c *coreBackupCommand) Run(ctx context.Context, g *globals, api *apiClient, cores *coreCommands) error {
	// backup.Save renames a temporary file to c.File, which would replace a device or a pipe.
	if stat, err := os.Stat(c.File); c.File == "" || c.File == "-" || err == nil && !stat.Mode().IsRegular() {
		return usageErrorf("%q is not a regular file; name one, such as doyen.bak", c.File)
	}
	path, err := resolveSymlinks(c.File)
	if err != nil {
		return fmt.Errorf("%s was not saved: %w", c.File, err)
	}
	api.cores = cores.Core
	saveBackup := backup.Save
	if c.Force {
		saveBackup = backup.ForceSave
	}
	var info backup.Info
	err = api.callWithFailover(ctx, func(conn grpc.ClientConnInterface) (err error) {
		info, err = saveBackup(path, func(w io.Writer) error { return api.downloadBackup(ctx, conn, w) })
		return errs.FromRPC(err)
	})
	switch {
	case errors.Is(err, backup.ErrNotReplaced):
		return fmt.Errorf("%s was not saved: %w; name another file, or pass --force", c.File, err)
	case err != nil:
		return fmt.Errorf("%s was not saved: %w", c.File, cores.addAdvice(err))
	case c.JSON:
		return writeJSON(g.stdout, info)
	}
	return writeLine(g.stdout, "Saved %s: %d bytes of the cluster %q, checksum %s.", c.File, info.Size, info.Cluster, info.SHA256)
}

// resolveSymlinks returns the file that path refers to, which need not exist. A
// rename to path itself would replace a symbolic link, and leave its target stale.
func resolveSymlinks(path string) (string, error) {
	const maxSymlinks = 40
	for range maxSymlinks {
		directory, name := filepath.Split(path) // Unlike filepath.Dir, this keeps a ".." that follows a link.
		target, err := os.Readlink(path)
		if err != nil { // path is not a link
			directory, err = filepath.EvalSymlinks(directory + ".")
			return filepath.Join(directory, name), err
		}
		path = target
		if !filepath.IsAbs(target) {
			path = directory + target
		}
	}
	return "", syscall.ELOOP
}

// downloadBackup copies a backup to w. --timeout applies to each chunk.
func (r *apiClient) downloadBackup(ctx context.Context, conn grpc.ClientConnInterface, w io.Writer) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timeoutError := r.newTimeoutError()
	idleTimer := time.AfterFunc(r.g.Timeout, func() { cancel(timeoutError) })
	defer idleTimer.Stop()
	stream, err := pb.NewCoreClient(conn).Backup(ctx, new(pb.BackupRequest))
	if err == nil {
		err = transport.CopyStream(stream.Recv, func(chunk *pb.BackupChunk) error {
			idleTimer.Reset(r.g.Timeout)
			_, err := w.Write(chunk.Data)
			return err
		})
	}
	return preferContextCause(ctx, err)
}
