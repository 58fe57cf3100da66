apiVersion: 1

datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      httpMethod: POST
      timeInterval: 15s # three scrapes, so that each rate covers a minute
      exemplarTraceIdDestinations:
        # Straight to Jaeger, since an anonymous viewer may not open Explore. $$ is a literal $ here.
        - name: trace_id
          url: http://localhost:16686/trace/$${__value.raw}
          urlDisplayLabel: Open in Jaeger
