# NOT RUN: written from KubeRay's RayJob format, and never tried on Kubernetes.
# The image has stepwell installed. The volume is ReadWriteMany, and holds recipe.yaml and its files.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: stepwell
spec:
  entrypoint: >-
    stepwell train /shared/recipe.yaml --run-dir /shared/run
    cluster.address=auto cluster.num_nodes=2 cluster.gpus_per_node=8 policy.parallel.data=16
    policy.generation.replicas=4 recovery.deadlines.placement=900
  backoffLimit: 3 # the same command goes on from the last finished step
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"} # without CPUs, it gets no workers
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              resources: {limits: {cpu: 4, memory: 16Gi}}
              env: [{name: STEPWELL_HOME, value: /shared/home}]
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - {name: shared, persistentVolumeClaim: {claimName: YOUR_CLAIM}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources: {limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi}}
                volumeMounts: *mounts
            volumes: *volumes
