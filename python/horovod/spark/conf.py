"""Settings of Spark that matter to elastic jobs, as pairs for `SparkConf.set(*pair)`."""

SPARK_CONF_MAX_INT = "2147483647"
# Spark insists on fewer attempts for each node than for the task in all.
SPARK_CONF_MAX_INT_MINUS_ONE = "2147483646"

_TASK_FAILURES = "spark.task.maxFailures"
_ENABLED = "spark.blacklist.enabled"
_STAGE_EXECUTOR = "spark.blacklist.stage.maxFailedTasksPerExecutor"
_STAGE_NODE = "spark.blacklist.stage.maxFailedExecutorsPerNode"
_TASK_EXECUTOR = "spark.blacklist.task.maxTaskAttemptsPerExecutor"
_TASK_NODE = "spark.blacklist.task.maxTaskAttemptsPerNode"
_APP_EXECUTOR = "spark.blacklist.application.maxFailedTasksPerExecutor"
_APP_NODE = "spark.blacklist.application.maxFailedExecutorsPerNode"

# How often Spark runs a task again. An elastic job ends when one task has used that up.
SPARK_CONF_ALWAYS_RESTART_FAILED_TASK = (_TASK_FAILURES, SPARK_CONF_MAX_INT)

# Whether Spark avoids executors and nodes on which tasks have failed. The rest need it.
SPARK_CONF_BLACKLIST_ENABLED = (_ENABLED, "true")
SPARK_CONF_BLACKLIST_DISABLED = (_ENABLED, "false")

# For any task of the same job.
SPARK_CONF_REUSE_FAILED_EXECUTOR = (_STAGE_EXECUTOR, SPARK_CONF_MAX_INT)
SPARK_CONF_DONT_REUSE_FAILED_EXECUTOR = (_STAGE_EXECUTOR, "1")
SPARK_CONF_REUSE_FAILING_NODE = (_STAGE_NODE, SPARK_CONF_MAX_INT_MINUS_ONE)
SPARK_CONF_DONT_REUSE_FAILING_NODE = (_STAGE_NODE, "1")

# For the task that failed.
SPARK_CONF_REUSE_EXECUTOR_ALWAYS_FOR_SAME_TASK = (_TASK_EXECUTOR, SPARK_CONF_MAX_INT)
SPARK_CONF_REUSE_EXECUTOR_ONCE_FOR_SAME_TASK = (_TASK_EXECUTOR, "2")
SPARK_CONF_DONT_REUSE_EXECUTOR_FOR_SAME_TASK = (_TASK_EXECUTOR, "1")
SPARK_CONF_REUSE_NODE_ALWAYS_FOR_SAME_TASK = (_TASK_NODE, SPARK_CONF_MAX_INT_MINUS_ONE)
SPARK_CONF_REUSE_NODE_ONCE_FOR_SAME_TASK = (_TASK_NODE, "2")
SPARK_CONF_DONT_REUSE_NODE_FOR_SAME_TASK = (_TASK_NODE, "1")

# For the application's later jobs.
SPARK_CONF_REUSE_FAILED_EXECUTOR_IN_APP = (_APP_EXECUTOR, SPARK_CONF_MAX_INT)
SPARK_CONF_DONT_REUSE_FAILED_EXECUTOR_IN_APP = (_APP_EXECUTOR, "1")
SPARK_CONF_REUSE_FAILING_NODE_IN_APP = (_APP_NODE, SPARK_CONF_MAX_INT)
SPARK_CONF_DONT_REUSE_FAILING_NODE_IN_APP = (_APP_NODE, "1")

SPARK_CONF_DEFAULT_VALUES = {
    _TASK_FAILURES: "4",
    _ENABLED: "false",
    _STAGE_EXECUTOR: "2",
    _STAGE_NODE: "2",
    _TASK_EXECUTOR: "1",
    _TASK_NODE: "2",
    _APP_EXECUTOR: "2",
    _APP_NODE: "2",
}
