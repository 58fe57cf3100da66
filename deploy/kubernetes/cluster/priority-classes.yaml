# These decide which pods keep their nodes and GPUs when there are too few. They do not order requests.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: latency-critical
value: 100000
description: The gateway and the classifiers, without which no run gets an answer.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: latency-interactive
value: 10000
description: Generation and applications that somebody is waiting for.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: latency-batch
value: -100
preemptionPolicy: Never
description: Indexing, evaluation and training, which take only idle GPUs and give them up first.
