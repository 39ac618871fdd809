# What the OpenAPI document says beyond the schemas and http.yaml.
openapiOptions:
  file:
    - file: doyen/v1/core.proto
      option: &document
        info: {title: Doyen, version: v1}
        responses:
          default:
            description: The call failed.
            schema: {jsonSchema: {ref: .doyen.v1.Error}}
    - file: doyen/v1/gateway.proto
      option: *document
