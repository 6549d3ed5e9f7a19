# Online DPO learns the quickstart's task from pairs of a right and a wrong answer, on two CPU cores.
base: ../configs/quickstart.yaml
run:
  steps: 40
algo:
  loss: dpo
