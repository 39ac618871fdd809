# The HTTP code lands outside this folder, so that the SDK does not link it.
version: v2
inputs:
  - directory: .
    paths: [doyen/v1/core.proto, doyen/v1/errors.proto, doyen/v1/gateway.proto]
plugins:
  - local: protoc-gen-grpc-gateway
    out: ../gateway/httpapi/internal
    opt: [paths=source_relative, standalone=true, grpc_api_configuration=http.yaml]
  - local: protoc-gen-openapiv2
    out: ../gateway/httpapi
    strategy: all
    opt:
      - grpc_api_configuration=http.yaml
      - openapi_configuration=openapi.yaml
      - allow_merge=true
      - merge_file_name=doyen
      - disable_default_errors=true
      - disable_service_tags=true
      - openapi_naming_strategy=simple
