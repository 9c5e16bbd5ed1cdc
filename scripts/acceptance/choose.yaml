# The questions are model-written. They compare two backends, and say nothing of a model's quality.
task: podserve_choose
dataset_path: json
dataset_kwargs: {data_files: {test: scripts/acceptance/questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}, {metric: acc_norm}]
metadata: {version: 1}
