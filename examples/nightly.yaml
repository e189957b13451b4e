# Each night, train the champion on that day's data, and replace it only with a better model.
#   once:  stepwell train nightly.yaml policy.model_name=HuggingFaceTB/SmolLM2-135M-Instruct
#   then:  stepwell up nightly.yaml
policy:
  model_name: models:/nightly@champion
data:
  train: today.jsonl            # read when a run starts, so replace it, or point this link elsewhere
  validation: validation.jsonl
env:
  rewards: [math]
logger:
  mlflow: {promote_to: champion}
schedule: {cron: "0 2 * * *", timezone: Europe/Berlin}
