# The HTTP routes. Names may hold slashes, so they never travel in the path.
type: google.api.Service
config_version: 3
http:
  rules:
    - {selector: doyen.v1.Gateway.OpenSession, post: /v1/sessions, body: "*"}
    - {selector: doyen.v1.Gateway.RenewSession, post: /v1/sessions/renew, body: "*"}
    - {selector: doyen.v1.Gateway.CloseSession, post: /v1/sessions/close, body: "*"}
    - {selector: doyen.v1.Gateway.ReportExit, post: /v1/sessions/report-exit, body: "*"}
    - {selector: doyen.v1.Gateway.AcquireLock, post: /v1/locks/acquire, body: "*"}
    - {selector: doyen.v1.Gateway.ReleaseLock, post: /v1/locks/release, body: "*"}
    - {selector: doyen.v1.Gateway.ListLocks, get: /v1/locks}
    - {selector: doyen.v1.Gateway.WatchLock, get: /v1/locks/watch}
    - {selector: doyen.v1.Gateway.ListOnceKeys, get: /v1/once-keys}
    - {selector: doyen.v1.Gateway.DeleteOnceKeys, post: /v1/once-keys/delete, body: "*"}
    - {selector: doyen.v1.Gateway.GetGroup, get: /v1/groups/get}
    - {selector: doyen.v1.Gateway.SyncGroup, post: /v1/groups/sync, body: "*"}
    - {selector: doyen.v1.Gateway.ListGroups, get: /v1/groups}
    - {selector: doyen.v1.Gateway.ListOwners, get: /v1/groups/owners}
    - {selector: doyen.v1.Gateway.ListWorkers, get: /v1/groups/workers}
    - {selector: doyen.v1.Gateway.ListOverlaps, get: /v1/groups/overlaps}
    - {selector: doyen.v1.Gateway.Locate, get: /v1/groups/locate}
    - {selector: doyen.v1.Gateway.WatchOwners, get: /v1/groups/watch}
    - {selector: doyen.v1.Gateway.PreviewPlan, post: /v1/groups/plan, body: "*"}
    - {selector: doyen.v1.Gateway.SetGroup, post: /v1/groups/set, body: "*"}
    - {selector: doyen.v1.Gateway.ResizeGroup, post: /v1/groups/resize, body: "*"}
    - {selector: doyen.v1.Gateway.DeleteGroup, post: /v1/groups/delete, body: "*"}
    - {selector: doyen.v1.Gateway.DrainWorker, post: /v1/groups/drain, body: "*"}
    - {selector: doyen.v1.Gateway.EvictWorker, post: /v1/groups/evict, body: "*"}
    - {selector: doyen.v1.Gateway.SetWorkerWeight, post: /v1/groups/weight, body: "*"}
    - {selector: doyen.v1.Gateway.AddPartitions, post: /v1/partitions/add, body: "*"}
    - {selector: doyen.v1.Gateway.RemovePartitions, post: /v1/partitions/remove, body: "*"}
    - {selector: doyen.v1.Gateway.SyncPartitions, post: /v1/partitions/sync, body: "*"}
    - {selector: doyen.v1.Gateway.MovePartition, post: /v1/partitions/move, body: "*"}
    - {selector: doyen.v1.Gateway.UnpinPartition, post: /v1/partitions/unpin, body: "*"}
    - {selector: doyen.v1.Gateway.Check, get: /v1/check}
    - {selector: doyen.v1.Gateway.History, get: /v1/history}
    - {selector: doyen.v1.Gateway.Explain, get: /v1/explain}
    - {selector: doyen.v1.Gateway.Revoke, post: /v1/revoke, body: "*"}
    - {selector: doyen.v1.Gateway.Watch, get: /v1/watch}
    - {selector: doyen.v1.Gateway.Ping, get: /v1/ping}
    - {selector: doyen.v1.Gateway.Status, get: /v1/status}
    - {selector: doyen.v1.Gateway.ListMembers, get: /v1/members}
    - {selector: doyen.v1.Gateway.SetMemberTags, post: /v1/members/tags, body: "*"}
    - {selector: doyen.v1.Gateway.ForgetMember, post: /v1/members/forget, body: "*"}
    - {selector: doyen.v1.Gateway.WatchMembers, get: /v1/members/watch}
    - {selector: doyen.v1.Gateway.WatchLead, get: /v1/lead/watch}
    - {selector: doyen.v1.Core.CoreMembers, get: /v1/core/members}
    - {selector: doyen.v1.Core.RemoveCore, post: /v1/core/remove, body: "*"}
    - {selector: doyen.v1.Core.Backup, post: /v1/core/backup, body: "*"}
