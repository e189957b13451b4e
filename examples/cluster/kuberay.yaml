# Trains until the run is complete, through preemption, lost pods and the death of Ray. Needs KubeRay 1.5.1 or newer.
# NOT RUN on Kubernetes: written from KubeRay's source. Only train.sh has run, as a job of a local Ray cluster.
# The image has stepwell, ray[default] and wget. The volume is ReadWriteMany, and holds recipe.yaml and its files.
# docs/scaling.md says what happens in each case.
apiVersion: v1
kind: ConfigMap
metadata:
  name: stepwell
data:
  train.sh: |
    set -u
    recipe=$1 run=$2
    max_failures=3 # in a row, with no step finished between them
    failures_file=$run.failures # outlives the cluster

    read_run() {
      fields=$(stepwell status "$run" --json |
        python -c 'import json; run = json.loads(input()); print(run["state"], run["step"])') || fields="new 0"
      read -r state step <<<"$fields"
    } 2>/dev/null

    # KubeRay retries a failed job whatever its exit status, but never a stopped one.
    give_up() {
      echo "train.sh: $1" >&2
      rm -f "$failures_file"
      ray job stop --address=http://127.0.0.1:8265 stepwell # ends this script too, unless Ray is gone
      exit 1
    }

    # A file server frees the locks of a dead host only after a while.
    for _ in {1..60}; do
      read_run
      [[ $state == running ]] || break
      echo "train.sh: Waiting for the lock on $run." >&2
      sleep 10
    done

    stepwell train "$recipe" --run-dir "$run" "${@:3}" checkpointing.checkpoint_must_save_by=null
    case $? in
      0) rm -f "$failures_file"; exit ;;
      2) give_up "Stopping on bad input." ;;
      130 | 143) give_up "The run was asked to stop." ;;
    esac

    read_run
    last_step=-1 failures=0
    [[ -s $failures_file ]] && read -r last_step failures <"$failures_file"
    failures=$((step > last_step ? 1 : failures + 1))
    echo "$step $failures" >"$failures_file"
    ((failures < max_failures)) || give_up "Giving up after $failures failures with no progress beyond step $step."
    exit 1
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: stepwell
  # labels: {kueue.x-k8s.io/queue-name: YOUR_QUEUE} # with Kueue
spec:
  jobId: stepwell # train.sh stops the job by this id
  entrypoint: >-
    bash /scripts/train.sh /shared/recipe.yaml /shared/run
    cluster.address=auto cluster.num_nodes=2 cluster.gpus_per_node=8 policy.parallel.data=16
    policy.generation.replicas=4 recovery.deadlines.placement=900
  submissionMode: SidecarMode # a lost head fails the attempt, and there is no submitter pod to lose
  backoffLimit: 100 # each failure or lost head uses one, and gets a new cluster
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # the image's; authOptions needs it
    authOptions: {mode: token} # Ray does not start without a token, and KubeRay makes one for each cluster
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"} # without CPUs, it gets no workers
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: YOUR_IMAGE
              resources: {limits: {cpu: 4, memory: 16Gi}}
              env: [{name: STEPWELL_HOME, value: /shared/home}]
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: scripts, mountPath: /scripts}
          volumes:
            - &shared {name: shared, persistentVolumeClaim: {claimName: YOUR_CLAIM}}
            - {name: scripts, configMap: {name: stepwell}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never # KubeRay then replaces a pod whose raylet has died
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources: {limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi}}
                volumeMounts: [{name: shared, mountPath: /shared}]
            volumes: [*shared]
