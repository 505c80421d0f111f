// The part of CANN's host API that the kernels' entry point uses.
#pragma once

using aclError = int;
constexpr aclError ACL_SUCCESS = 0;
enum aclrtLastErrLevel { ACL_RT_THREAD_LEVEL = 0 };

extern "C" aclError aclrtGetLastError(aclrtLastErrLevel level);
extern "C" const char* aclGetRecentErrMsg();
