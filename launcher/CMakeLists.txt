# The layers, bottom up. Each may use only those before it.

add_library(hvd_policy STATIC
  policy/adoption.cpp
  policy/burn_in_stage.cpp
  policy/partition.cpp
  policy/placement.cpp
  policy/policy.cpp
  policy/rendezvous.cpp
  policy/restarts.cpp
  policy/slot_demand.cpp
  policy/static_policy.cpp
  policy/worker_environment.cpp
  policy/worker_table.cpp
  policy/elastic/adoption.cpp
  policy/elastic/elastic_policy.cpp
  policy/elastic/host_table.cpp
  policy/elastic/recovery.cpp
  policy/elastic/restart_policy.cpp
  policy/elastic/scaling.cpp
  policy/elastic/slot_wait.cpp)
target_link_libraries(hvd_policy PUBLIC hvd_config)

add_library(hvd_output STATIC
  output/console.cpp
  output/input.cpp
  output/line_writer.cpp
  output/log.cpp
  output/log_files.cpp
  output/prompt.cpp
  output/screen.cpp
  output/worker_logs.cpp)
target_link_libraries(hvd_output PUBLIC hvd_policy PRIVATE hvd_spdlog)

add_library(hvd_history STATIC
  history/control_socket.cpp
  history/history_writer.cpp
  history/job_folder.cpp
  history/job_recorder.cpp
  history/log_reader.cpp
  history/record.cpp
  history/series.cpp
  history/store.cpp)
target_link_libraries(hvd_history PUBLIC hvd_output nlohmann_json::nlohmann_json)

add_library(hvd_hosts STATIC
  hosts/agent_request.cpp
  hosts/agent_starter.cpp
  hosts/burn_in.cpp
  hosts/burn_in_trial.cpp
  hosts/call_back_connector.cpp
  hosts/connector.cpp
  hosts/daemon_connector.cpp
  hosts/dismisser.cpp
  hosts/host_pool.cpp
  hosts/host_resumption.cpp hosts/idle_agents.cpp
  hosts/login_queue.cpp
  hosts/node_connector.cpp
  hosts/node_secret.cpp
  hosts/node_server.cpp
  hosts/reconnector.cpp
  hosts/remote_command.cpp
  hosts/requirement_check.cpp
  hosts/route_finder.cpp
  hosts/snapshot_roster.cpp
  hosts/srun_connector.cpp
  hosts/ssh_connector.cpp
  hosts/sync/manifest.cpp
  hosts/sync/progress.cpp
  hosts/sync/sender.cpp
  hosts/task_connector.cpp
  hosts/version_check.cpp)
target_link_libraries(hvd_hosts PUBLIC hvd_output hvd_daemon)

add_library(hvd_monitor STATIC
  monitor/diagnosis.cpp
  monitor/formats.cpp
  monitor/goodput.cpp
  monitor/job_metrics.cpp
  monitor/job_monitor.cpp
  monitor/log_view.cpp
  monitor/rank_groups.cpp
  monitor/stack_view.cpp
  monitor/status_collector.cpp
  monitor/status_view.cpp
  monitor/stragglers.cpp
  monitor/torch_calls.cpp
  monitor/trace.cpp
  monitor/trace_relay.cpp
  monitor/wait_graph.cpp
  monitor/watch_view.cpp)
target_link_libraries(hvd_monitor PUBLIC hvd_history hvd_hosts)

add_library(hvd_job STATIC
  job/breakpoints.cpp
  job/burn_in_gate.cpp
  job/dependency.cpp
  job/detach.cpp
  job/discovery.cpp
  job/event_hook.cpp
  job/frame_sender.cpp
  job/launcher_state.cpp
  job/launcher_state_keeper.cpp
  job/metrics_endpoint.cpp
  job/policy_events.cpp
  job/queueing.cpp
  job/resolve.cpp
  job/resolve_torchrun.cpp
  job/restart_loop.cpp
  job/run.cpp
  job/run_function.cpp
  job/supervisor.cpp
  job/supervisor_debugging.cpp
  job/supervisor_monitoring.cpp
  job/supervisor_takeover.cpp
  job/suspension.cpp
  job/takeover.cpp
  job/watchdog.cpp
  job/worker_group.cpp
  job/worker_output.cpp)
target_link_libraries(hvd_job PUBLIC hvd_monitor)

add_library(hvd_node STATIC
  node/command_filter.cpp
  node/endpoint_client.cpp
  node/node.cpp
  node/node_proxy.cpp)
target_link_libraries(hvd_node PUBLIC hvd_job)

# The launcher spends its time waiting. This halves the time to compile it.
foreach(part hvd_output hvd_history hvd_hosts hvd_monitor hvd_job hvd_node)
  target_compile_options(${part} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
