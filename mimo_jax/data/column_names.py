"""The names that data sets usually give to each part of a task."""

CHAT_COLUMNS = ("messages", "conversation", "conversations")
REPLY_COLUMNS = ("completion", "response")
# In order of preference. A short answer comes before a worked solution.
USUAL = {
    "prompt": ("prompt", "question", "problem", "query", "instruction", *CHAT_COLUMNS, "input"),
    "answer": (
        *("reward_model.ground_truth", "answer", "ground_truth", "final_answer", "expected_answer"),
        *("solution", "target", "label", "completion", "response", "output", "answerkey", "answer_key"),
    ),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history", "chat_history"),
    "tools": ("tools", "functions"),
    "choices": ("choices", "options", "answer_choices", "endings"),
    # Every one of these that a row fills is read, in this order.
    "context": (
        *("instruction", "context", "contexts", "passage", "passages", "paragraph", "article"),
        *("document", "documents", "story", "body", "table"),
    ),
}
